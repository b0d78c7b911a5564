"""When damage to links is repaired, and when it is not. All times are those of a fake clock."""

import pytest

from tests.model.kernel import ADVERTISED, HIDDEN
from tests.model.server import HOST, LOCAL_IP

BRIDGE, VXLAN, FLAT = "brqnet1", "vxlan-1", "brqflat"
UPLINKS = {"flat": "eth1", "vlan": "bond0.7"}
HOSTS_OWN = ["192.0.2.9", "2001:db8::9", ADVERTISED, "route"]


def repairs(caplog):
    return [line for line in caplog.messages if line.startswith("Repairing")]


def boot_on(cloud, network, address=None):
    """Return a port on `network`. Neutron has moved the uplink's `address` to the bridge."""
    kernel = cloud.kernel
    if network == "vlan":
        kernel.add("bond0.7", "vlan", up=True)
    if address:
        kernel.add(f"brq{network}", "bridge", up=True)
        kernel.add_address(UPLINKS[network], address)
    (port,) = cloud.boot(network=network)
    cloud.run(5)
    return port


def test_a_healthy_host_makes_no_call_and_no_write(cloud, ports):
    cloud.kernel.add("brqmapped", "bridge", up=True)
    for network in ("flat", "vlan", "mapped"):
        boot_on(cloud, network)
    before = cloud.heartbeat()["scanner_repairs"], cloud.kernel.netfilter.writes
    cloud.server.calls.clear()
    cloud.run(1000)

    assert (cloud.heartbeat()["scanner_repairs"], cloud.kernel.netfilter.writes) == before
    assert not cloud.server.calls and not cloud.damage()


@pytest.mark.parametrize("name", [BRIDGE, VXLAN])
@pytest.mark.parametrize("harm", ["delete", "down"])
def test_links_and_their_entries_are_back_within_a_second_without_the_server(
    cloud, ports, caplog, name, harm
):
    cloud.kernel.delete(name) if harm == "delete" else cloud.kernel.set(name, up=False)
    cloud.run(1)

    cloud.assert_all_is_right()
    cloud.run(5)
    assert "though its port is ACTIVE" not in caplog.text and not cloud.server.calls


@pytest.mark.parametrize("network", UPLINKS)
@pytest.mark.parametrize("harm", ["off its bridge", "the bridge goes"])
def test_an_uplink_that_the_host_does_not_use_goes_back(cloud, network, harm):
    port, uplink, kernel = boot_on(cloud, network), UPLINKS[network], cloud.kernel
    kernel.set(uplink, master=None) if harm == "off its bridge" else kernel.delete(f"brq{network}")
    cloud.run(1)

    assert kernel.master_of(uplink) == kernel.master_of(port.device) == f"brq{network}"


@pytest.mark.parametrize("network", UPLINKS)
@pytest.mark.parametrize("address", HOSTS_OWN)
def test_a_network_restart_finds_the_hosts_uplink_free(cloud, network, address):
    boot_on(cloud, network, address)
    kernel, uplink, bridge = cloud.kernel, UPLINKS[network], f"brq{network}"
    kernel.delete(bridge)
    cloud.run(30)

    assert not kernel.master_of(uplink) and bridge not in kernel.links
    assert "host's own traffic" in cloud.damage()[f"the uplink of {bridge}"]


def test_a_vlan_device_that_had_the_hosts_address_is_not_made_again(cloud):
    boot_on(cloud, "vlan", "192.0.2.9")
    cloud.kernel.delete("bond0.7")
    cloud.run(30)

    assert "bond0.7" not in cloud.kernel.links


@pytest.mark.parametrize("address", HOSTS_OWN)
def test_an_uplink_that_was_put_back_is_freed_when_it_gets_an_address(cloud, address):
    boot_on(cloud, "flat")
    cloud.kernel.set("eth1", master=None)
    cloud.run(3)
    assert cloud.kernel.master_of("eth1")
    cloud.kernel.add_address("eth1", address)
    cloud.run(1)

    assert not cloud.kernel.master_of("eth1")


def test_an_uplink_whose_address_neutron_has_moved_since_is_not_freed(cloud):
    port = boot_on(cloud, "flat")
    cloud.kernel.set("eth1", master=None)
    cloud.run(3)
    cloud.kernel.add_address("eth1", "192.0.2.9")
    cloud.server.update(port)
    cloud.run(30)

    assert cloud.kernel.master_of("eth1") == FLAT and cloud.kernel.addresses_of(FLAT)


@pytest.mark.parametrize(("network", "uplink"), [*UPLINKS.items(), ("net1", VXLAN)])
def test_an_uplink_on_the_operators_bridge_is_left_there_and_named(cloud, network, uplink):
    boot_on(cloud, network)
    kernel = cloud.kernel
    kernel.add("theirs", "bridge", up=True)
    kernel.set(uplink, master="theirs", up=False, mtu=1300)
    cloud.run(30)
    assert kernel.master_of(uplink) == "theirs"
    assert (kernel.links[uplink].up, kernel.links[uplink].mtu) == (False, 1300)
    assert "is on theirs" in cloud.damage()[f"the uplink of brq{network}"]

    kernel.set(uplink, up=True)
    kernel.delete("theirs")  # as in their next restart of the network
    cloud.run(30)
    assert not kernel.master_of(uplink)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"up": False}, "is down"), ({"carrier": False}, "has no carrier"), ({"mtu": 1300}, "1300")],
)
@pytest.mark.parametrize(("network", "link"), [("flat", "eth1"), ("vlan", "bond0")])
def test_a_physical_link_is_only_named(cloud, network, link, change, named):
    boot_on(cloud, network)
    cloud.kernel.set(link, **change)
    before = cloud.kernel.links[link]
    cloud.run(30)

    assert cloud.kernel.links[link] == before and named in str(cloud.damage())


@pytest.mark.parametrize("harm", ["delete", "down"])
def test_a_mapped_bridge_is_the_operators(cloud, harm):
    kernel, bridge = cloud.kernel, "brqmapped"
    kernel.add(bridge, "bridge", up=True)
    kernel.set(bridge, mtu=9000)
    port = boot_on(cloud, "mapped")
    kernel.delete(bridge) if harm == "delete" else kernel.set(bridge, up=False)
    cloud.run(30)
    assert not (bridge in kernel.links and kernel.links[bridge].up)
    assert "bridge_mappings" in cloud.damage()[bridge]

    kernel.add(bridge, "bridge", up=True) if harm == "delete" else kernel.set(bridge, up=True)
    cloud.run(1)
    assert kernel.master_of(port.device) == bridge and not +kernel.settings_of(bridge)
    assert harm == "delete" or kernel.links[bridge].mtu == 9000


@pytest.mark.parametrize("network", ["net1", "flat", "vlan"])
@pytest.mark.parametrize("maker", ["we", "another"])
def test_the_host_is_hidden_before_a_guest_goes_onto_a_new_bridge(cloud, network, maker):
    port, kernel, bridge = boot_on(cloud, network), cloud.kernel, f"brq{network}"
    attach, seen = kernel.attach, []
    kernel.attach = lambda *how: seen.append(+kernel.settings_of(bridge)) or attach(*how)
    kernel.delete(bridge)
    if maker == "another":
        kernel.add(bridge, "bridge", up=True)
    cloud.run(1)

    assert kernel.master_of(port.device) == bridge and seen == [HIDDEN, HIDDEN]


@pytest.mark.parametrize("danger", ["an address", "a port", "no bridge"])
def test_no_guest_goes_onto_a_bridge_that_leads_further_than_its_old_one(cloud, ports, danger):
    kernel = cloud.kernel
    kernel.delete(BRIDGE)
    kernel.add(BRIDGE, "veth" if danger == "no bridge" else "bridge", up=True)
    if danger == "an address":
        kernel.add_address(BRIDGE, "2001:db8::9")
    elif danger == "a port":
        kernel.set("eth1", master=BRIDGE)
    cloud.run(30)

    assert not any(map(kernel.master_of, [VXLAN, *(port.device for port in ports)]))
    assert BRIDGE in cloud.damage() and not +kernel.settings_of(BRIDGE)


def test_no_guest_goes_onto_a_mapped_bridge_until_it_is_as_hidden_as_before(cloud):
    kernel, bridge = cloud.kernel, "brqmapped"
    port = boot_on(cloud, "mapped")
    kernel.delete(bridge)
    kernel.add(bridge, "bridge", up=True)
    cloud.run(30)
    assert not kernel.master_of(port.device) and "disable_ipv6" in cloud.damage()[bridge]

    kernel.settings_of(bridge).update(HIDDEN)
    cloud.run(14)
    assert kernel.master_of(port.device) == bridge


def test_a_guests_router_advertisement_does_not_end_its_networks_repairs(cloud, ports):
    cloud.kernel.settings_of(BRIDGE).clear()
    cloud.kernel.add_address(BRIDGE, ADVERTISED)
    cloud.kernel.delete(BRIDGE)
    cloud.run(1)

    cloud.assert_all_is_right()


@pytest.mark.parametrize("is_nft", [True, False])
@pytest.mark.parametrize("program", ["iptables", "ebtables"])
def test_no_tap_goes_back_while_its_filters_cannot_be_restored(cloud, ports, is_nft, program):
    cloud.kernel.netfilter.is_nft = is_nft
    cloud.restart()
    cloud.run(30)
    cloud.kernel.netfilter.flush(program)
    restore, cloud.kernel.netfilter._restore = cloud.kernel.netfilter._restore, None
    cloud.kernel.delete(BRIDGE)
    cloud.run(60)
    assert not cloud.kernel.master_of(ports[0].device)

    cloud.kernel.netfilter._restore = restore
    cloud.run(80)
    cloud.assert_all_is_right()


def test_the_bridge_waits_for_the_link_that_it_depends_on(cloud, ports, caplog):
    for name in (VXLAN, "eth0"):
        cloud.kernel.delete(name)
    cloud.run(100)
    assert VXLAN not in cloud.kernel.links and caplog.text.count("Not repairing eth0") == 1

    cloud.kernel.add("eth0", "veth", up=True, carrier=True)
    cloud.kernel.add_address("eth0", LOCAL_IP)
    cloud.run(2)
    cloud.assert_all_is_right()


@pytest.mark.parametrize("how", ["by hand", "deactivated", "never attached", "elsewhere"])
def test_a_tap_that_was_not_on_its_bridge_is_not_put_on_the_new_one(cloud, ports, how):
    kernel, tap = cloud.kernel, ports[0].device
    if how == "never attached":
        kernel.delete(tap)
        kernel.add(tap)
    elif how == "elsewhere":
        kernel.add("other", "bridge")
        kernel.set(tap, master="other")
        cloud.run(1)
        kernel.delete("other")
    elif how == "deactivated":
        cloud.loop.mgr.remove_interface = lambda bridge, tap: kernel.set(tap, master=None)
        arguments = {"port_id": ports[0].id, "network_id": "net1", "host": HOST}
        cloud.loop.rpc_callbacks.binding_deactivate(None, **arguments)
    else:
        kernel.set(tap, master=None)
    cloud.run(0 if how == "deactivated" else 2)
    kernel.delete(BRIDGE)
    cloud.run(30)

    assert kernel.links[ports[1].device].master and not kernel.links[tap].master


@pytest.mark.parametrize("failures", [0, 1, 30])
def test_a_tap_that_a_person_set_down_stays_down_through_every_repair(cloud, ports, failures):
    for port in ports:
        cloud.kernel.set(port.device, up=False)
    cloud.kernel.netfilter.flush("ebtables")
    cloud.kernel.fails.update(dict.fromkeys(("ebtables", "mtu"), failures))
    for name in (BRIDGE, VXLAN):
        cloud.kernel.delete(name)
    cloud.lose_messages(lambda: cloud.server.set_mtu("net1", 1300))
    cloud.run(60)

    assert not any(cloud.kernel.links[port.device].up for port in ports)
    assert cloud.kernel.master_of(VXLAN) == BRIDGE


def test_a_deleted_network_is_not_made_again(cloud, ports):
    cloud.loop.mgr.delete_bridge = lambda name: [*map(cloud.kernel.delete, [VXLAN, name])]
    cloud.loop.rpc_callbacks.network_delete(None, network_id="net1")
    cloud.run(60)

    assert not {BRIDGE, VXLAN} & cloud.kernel.links.keys()


def test_a_vni_stays_with_the_newest_network_even_before_the_catch_up(cloud, ports):
    cloud.is_connected = False
    cloud.server.delete_network("net1")
    cloud.is_connected = True
    cloud.server.add_network("net3", 1)
    (new,) = cloud.boot(network="net3")
    for _ in range(300):
        cloud.run(0.1)
        assert new.status != "ACTIVE" or cloud.kernel.master_of(VXLAN) == "brqnet3"

    cloud.kernel.delete(new.device)
    cloud.kernel.delete(VXLAN)
    cloud.run(30)
    assert VXLAN not in cloud.kernel.links and "newer network" in str(cloud.damage())


def test_nothing_is_repaired_for_ports_that_the_catch_up_finds_deleted(cloud, ports):
    cloud.lose_messages(lambda: cloud.server.delete_network("net1"))
    cloud.run(25)
    for name in (BRIDGE, VXLAN):
        cloud.kernel.delete(name)
    cloud.run(30)

    assert not {BRIDGE, VXLAN} & cloud.kernel.links.keys()


def test_a_repair_that_is_undone_slows_down_and_shows_in_the_heartbeat(cloud, ports, caplog):
    caplog.clear()
    for _ in range(1500):
        if cloud.kernel.links[VXLAN].master:
            cloud.kernel.set(VXLAN, master=None)
        cloud.run(0.2)

    assert 8 <= len(repairs(caplog)) <= 5 + 300 / 60
    assert cloud.damage() == {
        BRIDGE: f"{VXLAN} is off its bridge; something keeps undoing its repair"
    }
    while not cloud.kernel.links[VXLAN].master:
        cloud.run(1)
    assert "mended for now, but something keeps undoing" in cloud.damage()[BRIDGE]
    cloud.run(100)
    cloud.assert_all_is_right()
    assert cloud.damage() == {}


def test_a_repair_that_works_at_its_fifth_attempt_is_not_taken_for_a_fight(cloud, ports, caplog):
    cloud.kernel.set(VXLAN, mtu=1300)
    cloud.kernel.fails["mtu"] = 4 * 2  # the tunnel's and the bridge's
    cloud.run(20)

    assert caplog.text.count("Cannot repair") == 4 and cloud.kernel.links[VXLAN].mtu > 1300
    assert cloud.damage() == {} and cloud.status()["why"] is None


def test_with_the_option_off_damage_is_only_named(cloud, ports, caplog):
    cloud.set_repair(False)
    cloud.kernel.netfilter.flush("iptables")
    cloud.kernel.delete(BRIDGE)
    cloud.lose_messages(lambda: None)
    cloud.run(60)

    assert not (cloud.kernel.rules() or BRIDGE in cloud.kernel.links or cloud.server.calls)
    for subject in ("iptables", BRIDGE, "after a reconnect"):
        assert caplog.text.count(f"Not repairing {subject}: ") == 1
    assert cloud.damage().keys() == {"iptables", BRIDGE, "catching up"}

    cloud.set_repair(True)
    cloud.run(7)
    cloud.assert_all_is_right()


def test_an_mtu_that_cannot_be_set_keeps_no_tap_off_its_bridge_and_parks_none(cloud, ports):
    cloud.kernel.fails["mtu"] = 10**6
    cloud.server.set_mtu("net1", 1450)
    cloud.run(200)
    assert "mtu has a fault" in cloud.damage()[f"the MTU of {BRIDGE}"]
    assert not cloud.heartbeat()["parked_devices"]
    cloud.kernel.delete(BRIDGE)
    cloud.run(1)

    assert all(cloud.kernel.links[port.device].master for port in ports)


def test_a_path_whose_mtu_was_raised_by_hand_keeps_it(cloud, ports):
    path = ports[0].device, VXLAN, BRIDGE
    for name in path:
        cloud.kernel.set(name, mtu=8950)
    cloud.run(30)

    assert {cloud.kernel.links[name].mtu for name in path} == {8950} and not cloud.damage()


def test_the_mtu_of_a_flat_networks_uplink_is_the_operators(cloud):
    boot_on(cloud, "flat")
    cloud.kernel.set("eth1", mtu=9000)
    cloud.run(30)

    assert cloud.kernel.links["eth1"].mtu == 9000 and not cloud.damage()


def test_a_vlan_device_follows_its_network_as_far_as_its_parent_allows(cloud):
    boot_on(cloud, "vlan")
    links = "bond0", "bond0.7", "brqvlan"
    cloud.kernel.set("bond0", mtu=4000)
    for mtu, wanted in [(3000, [4000, 3000, 3000]), (9000, [4000] * 3), (1400, [4000, 4000, 1400])]:
        cloud.server.set_mtu("vlan", mtu)
        cloud.run(5)

        assert [cloud.kernel.links[name].mtu for name in links] == wanted
        assert bool(cloud.damage()) == (mtu == 9000)


def test_a_long_uplink_name_is_shortened_once(cloud, caplog):
    caplog.set_level("INFO")
    cloud.kernel.add("a-very-long-one", "veth", up=True, carrier=True)
    cloud.loop.mgr.interface_mappings["vlan"] = "a-very-long-one"
    cloud.boot(network="vlan")
    cloud.run(30)
    assert "was shortened" in caplog.text
    caplog.clear()
    cloud.run(100)

    assert not caplog.text


def test_a_fault_in_one_area_stops_no_port_and_no_other_repair(cloud, ports):
    del cloud.loop.mgr.local_int
    (port,) = cloud.boot()
    cloud.run(30)
    cloud.kernel.netfilter.flush("iptables")
    cloud.run(1)

    assert port.status == "ACTIVE" and cloud.allows(port, 22)
    assert "cannot be checked" in cloud.damage()["links"]


def test_a_tunnel_whose_local_address_is_gone_is_made_again(cloud, ports, option):
    option("local_ip", "198.51.100.99", "VXLAN")
    cloud.kernel.add_address("eth0", "198.51.100.99")
    cloud.restart()
    cloud.run(30)
    assert LOCAL_IP in cloud.damage()[f"the settings of {VXLAN}"]

    cloud.kernel.flush_addresses("eth0")
    cloud.kernel.add_address("eth0", "198.51.100.99")
    cloud.run(2)
    ifindex = cloud.kernel.links[VXLAN].ifindex
    assert cloud.kernel.tunnels[ifindex].local == "198.51.100.99" and not cloud.damage()
    assert cloud.kernel.master_of(VXLAN) == BRIDGE and cloud.kernel.forwarding[ifindex]


def test_a_tunnel_with_another_udp_port_is_left_and_named(cloud, ports, option):
    before = cloud.kernel.links[VXLAN]
    option("udp_dstport", 4789, "VXLAN")
    cloud.restart()
    cloud.run(30)

    assert cloud.kernel.links[VXLAN] == before
    assert "udp_dstport 8472 and not 4789" in cloud.damage()[f"the settings of {VXLAN}"]


def stall_one_look(cloud, monkeypatch):
    """As on a host that swaps. The looks that follow rest for a minute."""
    survey = cloud.loop._scanner_daemon._upkeep.survey
    look = survey.look

    def look_slowly(area):
        cloud.clock.now += 1.2
        return look(area)

    with monkeypatch.context() as patches:
        patches.setattr(survey, "look", look_slowly)
        cloud.kernel.add("vxlan-theirs", "vxlan")
        cloud.run(5)


@pytest.mark.parametrize("name", [BRIDGE, VXLAN])
@pytest.mark.parametrize("harm", ["delete", "down"])
def test_a_broken_link_is_back_within_a_second_though_the_looks_rest(
    cloud, ports, monkeypatch, name, harm
):
    stall_one_look(cloud, monkeypatch)
    cloud.kernel.delete(name) if harm == "delete" else cloud.kernel.set(name, up=False)
    cloud.run(1)

    cloud.kernel.delete("vxlan-theirs")
    cloud.assert_all_is_right()


def test_what_a_poll_finds_is_repaired_though_the_looks_rest(cloud, ports, monkeypatch, caplog):
    stall_one_look(cloud, monkeypatch)
    cloud.kernel.set("vxlan-theirs", up=True)
    cloud.kernel.switches["iptables"] = 0
    cloud.run(14)

    assert repairs(caplog) and not cloud.damage()


def test_no_tap_goes_back_after_a_flush_in_the_middle_of_its_bridges_repair(
    cloud, ports, monkeypatch
):
    kernel, are_filtered = cloud.kernel, []
    set_link = kernel.set

    def flush_after_the_first(name, **fields):
        set_link(name, **fields)
        if name.startswith("tap") and fields.get("master"):
            are_filtered.append(any(name in rule for rule in forward_rules()))
            if len(are_filtered) == 1:
                kernel.netfilter.flush("iptables")

    def forward_rules():
        chains = kernel.netfilter.tables["iptables"].get("filter", {})
        return [rule for rules in chains.values() for rule in rules]

    monkeypatch.setattr(kernel, "set", flush_after_the_first)
    kernel.delete(BRIDGE)
    cloud.run(3)

    assert are_filtered == [True] * len(ports)
    cloud.assert_all_is_right()


def test_a_repair_that_works_at_last_is_not_said_to_be_undone(cloud, ports):
    cloud.kernel.fails["mtu"] = 4 * 2
    cloud.server.set_mtu("net1", 1450)
    while cloud.kernel.links[VXLAN].mtu != 1450:
        cloud.run(1)

    assert not cloud.kernel.fails["mtu"] and not cloud.damage()


@pytest.mark.parametrize(
    ("change", "what"), [({"master": None}, "left its bridge"), ({"up": False}, "was set down")]
)
@pytest.mark.parametrize("then", ["nothing", "it is deleted", "it is re-created"])
def test_an_isolated_tap_is_logged_once_unless_a_delete_follows(
    cloud, ports, caplog, change, what, then
):
    caplog.clear()
    cloud.kernel.set(tap := ports[0].device, **change)
    cloud.run(0.9)
    if then != "nothing":
        cloud.kernel.delete(tap)
    if then == "it is re-created":
        cloud.kernel.plug(ports[0])
    cloud.run(60)

    logged = [f"Device {tap} {what}, though its port is ACTIVE"] if then == "nothing" else []
    assert caplog.messages == logged
