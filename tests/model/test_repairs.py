"""When damage is repaired, and when it is not. All times are those of a fake clock."""

import pytest

from tests.model.server import HOST

BRIDGE, VXLAN = "brqnet1", "vxlan-1"


@pytest.fixture
def ports(cloud):
    """Twelve ACTIVE ports. Nova must hear no unplug of them."""
    cloud.server.set_rules("web", [(22, "web")])
    cloud.server.remote_ports["net1"].add(("mac", "198.51.100.2"))
    ports = cloud.boot(12)
    cloud.run(30)
    cloud.server.calls.clear()
    yield ports
    assert "unplugged" not in str(cloud.server.events[ports[-1].device])


def repairs(caplog):
    return [line for line in caplog.messages if "epairing" in line]


def test_a_healthy_host_makes_no_call_and_no_repair(cloud, ports):
    before = cloud.heartbeat()["scanner_repairs"]
    prefix = cloud.loop.sg_agent.firewall.iptables.wrap_name
    cloud.kernel.other_tables["mangle"] = [f"-A {prefix}-PREROUTING -j {prefix}-mark"]
    cloud.run(1000)

    assert not cloud.server.calls and cloud.heartbeat()["scanner_repairs"] == before


@pytest.mark.parametrize("what", ["iptables", "ip6tables", "ipsets", "anti_spoofing"])
@pytest.mark.parametrize("phase", [0.1, 5, 11])
def test_filters_are_back_within_fifteen_seconds_without_the_server(
    cloud, ports, caplog, what, phase
):
    cloud.run(phase)
    count = len(repairs(caplog))
    cloud.kernel.flush(what)
    cloud.run(13)

    assert not cloud.server.calls and len(repairs(caplog)) == count + 1
    cloud.assert_all_is_right()


def test_one_missing_rule_is_back_within_five_minutes(cloud, ports):
    rules = cloud.kernel.iptables["iptables"]["filter"]
    rules.remove(next(rule for rule in rules if "--dport 22" in rule))
    cloud.run(300)

    cloud.assert_all_is_right()


@pytest.mark.parametrize("name", [BRIDGE, VXLAN])
@pytest.mark.parametrize("harm", ["delete", "down"])
def test_links_and_their_entries_are_back_within_two_seconds(cloud, ports, caplog, name, harm):
    cloud.kernel.delete(name) if harm == "delete" else cloud.kernel.set(name, up=False)
    cloud.run(2)

    cloud.assert_all_is_right()
    assert "though its port is ACTIVE" not in caplog.text


def test_no_tap_goes_back_while_the_firewall_cannot_be_restored(cloud, ports):
    cloud.kernel.flush("iptables")
    cloud.kernel.fails["iptables"] = 10**6
    cloud.kernel.delete(BRIDGE)
    cloud.run(60)
    assert not cloud.kernel.links[ports[0].device].master

    cloud.kernel.fails.clear()
    cloud.run(80)
    cloud.assert_all_is_right()


def test_the_bridge_waits_for_the_link_that_it_depends_on(cloud, ports, caplog):
    for name in (VXLAN, "eth0"):
        cloud.kernel.delete(name)
    cloud.run(100)
    assert VXLAN not in cloud.kernel.links and "Not repairing eth0" in caplog.text

    cloud.kernel.add("eth0", "veth", up=True)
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


def test_a_tap_that_a_person_set_down_stays_down_through_every_repair(cloud, ports):
    for port in ports[:-1]:
        cloud.kernel.set(port.device, up=False)
    cloud.kernel.flush("anti_spoofing")
    for name in (BRIDGE, VXLAN):
        cloud.kernel.delete(name)
    cloud.lose_messages(lambda: None)
    cloud.run(60)

    assert [cloud.kernel.links[port.device].up for port in ports] == [False] * 11 + [True]
    assert cloud.kernel.forwarding[cloud.kernel.links[VXLAN].ifindex]


def test_a_deleted_network_is_not_made_again(cloud, ports):
    cloud.loop.mgr.delete_bridge = lambda name: [*map(cloud.kernel.delete, [VXLAN, name])]
    cloud.loop.rpc_callbacks.network_delete(None, network_id="net1")
    cloud.run(60)

    assert not {BRIDGE, VXLAN} & cloud.kernel.links.keys()


def test_a_repair_that_is_undone_slows_down_and_shows_in_the_heartbeat(cloud, ports, caplog):
    cloud.run(200)
    caplog.clear()
    for _ in range(1500):
        if cloud.kernel.links[VXLAN].master:
            cloud.kernel.set(VXLAN, master=None)
        cloud.run(0.2)

    assert 8 <= len(repairs(caplog)) <= 5 + 300 / 60
    assert cloud.heartbeat()["scanner_damage"] == {BRIDGE: f"{VXLAN} is off its bridge"}
    cloud.run(200)
    cloud.assert_all_is_right()
    assert cloud.heartbeat()["scanner_damage"] == {}


def test_with_the_option_off_damage_is_only_logged(cloud, ports, caplog):
    cloud.restart()
    cloud.loop._scanner_repairs = False
    cloud.run(30)
    cloud.server.calls.clear()
    cloud.kernel.flush("iptables")
    cloud.kernel.delete(BRIDGE)
    cloud.lose_messages(lambda: None)
    cloud.run(60)

    assert not (cloud.kernel.rules() or BRIDGE in cloud.kernel.links or cloud.server.calls)
    for subject in ("the firewall", BRIDGE, "after a reconnect"):
        assert f"Not repairing {subject}: " in caplog.text


def test_a_reconnect_makes_up_for_lost_messages_with_few_calls(cloud, ports):
    def changes():
        cloud.server.set_rules("web", [])
        cloud.server.update(ports[3], is_enabled=False)
        cloud.server.add_remote_port("net1", "new", "198.51.100.3")

    cloud.boot(88)
    cloud.run(60)
    cloud.server.calls.clear()
    cloud.lose_messages(changes)
    cloud.run(22)

    cloud.assert_all_is_right()
    assert (ports[0].address, "tcp", None) in cloud.kernel.cuts
    assert cloud.server.calls.total() <= 10


@pytest.mark.parametrize("lost", ["asking", "fetching", "reporting"])
@pytest.mark.parametrize("busy", [1, 12])
def test_calls_that_rabbitmq_has_lost_do_not_keep_a_revoked_rule(cloud, ports, lost, busy):
    cloud.server.set_rules("db", [(3306, None)])
    (alone,) = cloud.boot(groups=["db"])
    cloud.run(10)
    cloud.calls.delay = lambda call: 100 if call.what.startswith(lost) else 0.02
    for port in [alone, *ports][:busy]:
        cloud.server.update(port)
        cloud.run(3)
    cloud.calls.delay = lambda call: 0.02
    cloud.lose_messages(lambda: cloud.server.set_rules("db", []))
    assert cloud.allows(alone, 3306)
    cloud.run(25)

    assert not cloud.allows(alone, 3306)
    cloud.run(250)
    cloud.assert_all_is_right()


def test_hosts_that_reconnect_together_do_not_call_together(cloud, ports):
    waits = set()
    for _ in range(20):
        cloud.server.calls.clear()
        cloud.lose_messages(lambda: None)
        since = cloud.clock.now
        while not cloud.server.calls:
            cloud.run(1)
        waits.add(round(cloud.clock.now - since))
        cloud.run(5)

    assert len(waits) > 5 and max(waits) < 20


def test_an_address_that_two_members_shared_is_not_brought_back(cloud, ports, caplog):
    for addresses in (["10.0.9.9"], []):
        for port in ports[:2]:
            port.shared_addresses = addresses
        cloud.restart() if addresses else cloud.server.set_rules("web", [(22, "web")])
        cloud.run(30)

    assert "10.0.9.9/32" not in cloud.kernel.ipsets["NIPv4web"] and "ipset" not in caplog.text


def test_an_mtu_that_cannot_be_set_keeps_no_tap_off_its_bridge(cloud, ports):
    cloud.kernel.fails["mtu"] = 10**6
    cloud.server.set_mtu("net1", 1450)
    cloud.run(200)
    assert "mtu has a fault" in str(cloud.heartbeat()["scanner_parked"])
    cloud.kernel.delete(BRIDGE)
    cloud.run(2)

    assert all(cloud.kernel.links[port.device].master for port in ports)


def test_a_fault_in_looking_for_damage_holds_up_no_port(cloud, ports, caplog):
    del cloud.loop.mgr.local_int
    (port,) = cloud.boot()
    cloud.run(30)

    assert port.status == "ACTIVE" and 0 < caplog.text.count("Cannot look for damage") < 6


def test_links_wait_for_a_firewall_whose_repairs_have_slowed_down(cloud, ports):
    while "the firewall" not in cloud.heartbeat()["scanner_damage"]:
        cloud.kernel.flush("iptables")
        cloud.run(12)
    cloud.kernel.flush("iptables")
    cloud.kernel.set(VXLAN, master=None)
    while not cloud.kernel.links[VXLAN].master:
        cloud.run(0.1)

    assert cloud.kernel.rules()
