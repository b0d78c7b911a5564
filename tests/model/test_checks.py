"""The read-only checks: each names its fault, and none has a word to say on a healthy host."""

import pytest
from neutron.agent.linux.iptables_firewall import IptablesFirewallDriver
from neutron.agent.securitygroups_rpc import SecurityGroupAgentRpc

from scanner.netlink.netfilter import NFT, Notice
from scanner.netlink.queries import NeighbourTable
from scanner.neutron.status.checks import checker
from scanner.neutron.status.checks.table import CHECKS
from tests.model import host
from tests.model.kernel import NEVER_ENDS
from tests.model.server import HOST, Port
from tests.model.test_repairs import BRIDGE, VXLAN

NETWORKS = {"web": "net1", "db": "net1", "flat": "flat", "vlan": "vlan", "mapped": "mapped"}
CONNECTIONS = "/proc/sys/net/netfilter/nf_conntrack_"
NFT_TABLE = """table inet fw {{
\tchain forward {{
\t\ttype filter hook forward priority filter; policy drop;
\t\t{}
\t}}
}}
"""


@pytest.fixture
def vms(cloud):
    """A compute host with two physical networks, a mapped bridge and a pair that runs VRRP."""
    cloud.server.add_far_port(200)
    vms = {
        name: cloud.boot(1, network, shared_addresses=["10.0.0.250"] * (network == "net1"))[0]
        for name, network in NETWORKS.items()
    }
    cloud.run(30)
    cloud.server.calls.clear()
    assert_sound(cloud)
    return vms


def assert_sound(cloud):
    status = cloud.status()
    assert (status["why"], status["notices"], status["unread"]) == (None, [], [])
    assert not cloud.named() and cloud.heartbeat()["scanner_sound"]


def settings(link, **fields):
    def change(kernel, vms):
        name = vms[link].device if link in vms else link
        kernel.more_settings[kernel.links[name].ifindex].update(fields)

    return change


def qdisc(link, kind):
    def change(kernel, vms):
        name = vms[link].device if link in vms else link
        kernel.qdisc_kinds[kernel.links[name].ifindex]["root"] = kind

    return change


def rule(program, table, *commands):
    def change(kernel, vms):
        names = {"tap": vms["db"].device, "ip": vms["db"].address}
        kernel.netfilter.change(program, table, *(c.format(**names) for c in commands))

    return change


def nft_table(line):
    def change(kernel, vms):
        for words in ("list chains", "--stateless --terse list table inet fw"):
            kernel.outputs[f"nft {words}"] = NFT_TABLE.format(line)
        kernel.netfilter.notices[Notice(NFT, "fw", "forward")] = "nft (pid 9)"

    return change


def connections(count):
    numbers = {f"{CONNECTIONS}count": count, f"{CONNECTIONS}max": 1000}
    return lambda kernel, _: kernel.files.update(numbers)


def another_vlan(kernel, vms):
    settings("bond0.7", parent=kernel.links["bond0"].ifindex, number=8)(kernel, vms)


def isolate(kernel, vms):
    for link in ("web", "db"):
        settings(link, port_flags=frozenset({"isolated on"}))(kernel, vms)


ALL = " ".join(NETWORKS)
FAULTS = [
    ("tap-mtu", lambda kernel, vms: kernel.set(vms["db"].device, mtu=1399), "db"),
    ("qdisc", qdisc("db", "netem"), "db"),
    ("qdisc", qdisc("db", "tbf"), "db"),
    ("qdisc", qdisc("bond0", "netem"), "vlan"),
    ("bridge-port", settings("db", port_state="disabled"), "db"),
    ("bridge-port", settings(VXLAN, port_state="blocking"), "web db"),
    ("bridge-port", isolate, "web db"),
    ("connection-table", connections(995), ALL),
    ("guest-drop", rule("ebtables", "filter", "-A FORWARD -o {tap} -j DROP"), "db"),
    ("guest-drop", rule("iptables", "mangle", "-A PREROUTING -s {ip}/32 -j DROP"), "db"),
    ("guest-drop", nft_table("ct state established,related accept"), ALL),
    ("guest-drop", nft_table(f'iifname != "{BRIDGE}" accept'), "web db"),
    ("uplink", settings(VXLAN, number=9), "web db"),
    ("uplink", another_vlan, "vlan"),
    ("route", lambda kernel, _: kernel.unreachable.add("198.51.100.2"), "web db"),
    ("tunnel-drop", rule("iptables", "filter", "-A INPUT -j REJECT"), "web db"),
    ("tunnel-drop", rule("iptables", "filter", "-A OUTPUT -p udp --dport 8472 -j DROP"), "web db"),
]


@pytest.mark.parametrize(("check", "harm", "affected"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_fails_its_ports_and_the_host_and_nothing_is_written(
    cloud, vms, check, harm, affected
):
    cloud.set_repair(check != "tap-mtu")  # the bridge's MTU follows the tap's
    harm(cloud.kernel, vms)
    writes, status = cloud.kernel.netfilter.writes, cloud.status()
    found = {each["what"] for each in status["differences"] if each["check"] == check}
    rows = {name: cloud.status(vm.id)["ports"][0] for name, vm in vms.items()}
    named = {name for name, row in rows.items() if found.intersection(row["differences"])}
    cloud.run(100)

    assert found and status["why"] and named == set(affected.split())
    assert not cloud.heartbeat()["scanner_sound"] and found <= {*cloud.damage().values()}
    assert cloud.kernel.netfilter.writes == writes and set(cloud.server.calls) == {"read"}


HARMLESS = [
    qdisc("db", "noqueue"),
    qdisc("bond0", "htb"),
    settings("db", port_flags=frozenset({"isolated on"}), port_state="forwarding"),
    connections(800),
    lambda kernel, _: kernel.unreachable.add("198.51.100.99"),
    rule("iptables", "filter", "-A FORWARD -j REJECT"),
]


@pytest.mark.parametrize("change", HARMLESS)
def test_what_harms_no_port_is_not_named(cloud, vms, change):
    change(cloud.kernel, vms)
    assert_sound(cloud)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (qdisc("db", "htb"), "may slow or drop its frames: htb"),
        (connections(950), "over 90%"),
        (nft_table("tcp dport 22 accept"), "forward in the nft table inet fw]; l2-scanner trace"),
        (rule("iptables", "filter", "-A INPUT -s 192.0.2.0/24 -j DROP"), "INPUT in the filter"),
    ],
)
def test_what_is_not_certain_is_only_a_notice(cloud, vms, change, words):
    change(cloud.kernel, vms)
    status = cloud.status()

    assert words in str(status["notices"]) and not (status["why"] or cloud.named())


def test_a_table_that_bridged_packets_do_not_reach_is_no_fault(cloud, vms, monkeypatch):
    restart_with(cloud, monkeypatch, "noop")
    rule("iptables", "filter", "-A FORWARD -j DROP")(cloud.kernel, vms)
    assert "drops a guest's packets" in cloud.status()["why"]

    cloud.kernel.switches.update(iptables=0)
    assert not cloud.status()["why"]


def test_a_guest_that_does_not_run_fails_its_port_alone(cloud, vms):
    cloud.kernel.set(vms["db"].device, carrier=False)
    status = cloud.status(vms["db"].id)

    assert status["ports"][0]["state"] == "impaired" and "no carrier" in status["ports"][0]["why"]
    assert not status["why"] and cloud.named() == {vms["db"].device}


def restart_with(cloud, monkeypatch, driver):
    def with_driver(*arguments, **how):
        host.cfg.CONF.set_override("firewall_driver", driver, "SECURITYGROUP")
        return SecurityGroupAgentRpc(*arguments, **how)

    monkeypatch.setattr(host, "SecurityGroupAgentRpc", with_driver)
    for program in ("iptables", "ip6tables"):
        cloud.kernel.netfilter.flush(program)
    cloud.restart()
    cloud.run(30)


@pytest.mark.parametrize(
    ("driver", "words"), [("iptables_hybrid", "hybrid"), (None, "no firewall")]
)
def test_a_driver_that_filters_nothing_fails_the_ports_with_port_security(
    cloud, vms, monkeypatch, driver, words
):
    cloud.boot(1, "net1", [], owner="network:dhcp")
    restart_with(cloud, monkeypatch, driver)

    assert words in cloud.status()["why"] and cloud.named() == {vm.device for vm in vms.values()}


@pytest.mark.parametrize("driver", ["noop", "iptables_hybrid", None])
def test_a_network_node_is_sound_with_any_driver_and_a_standby_router(cloud, monkeypatch, driver):
    cloud.boot(1, "net1", [], owner="network:dhcp")
    (gateway,) = cloud.boot(1, "flat", [], owner="network:router_gateway")
    cloud.kernel.set(gateway.device, carrier=False)
    restart_with(cloud, monkeypatch, driver)
    status = cloud.status()

    assert not (status["why"] or cloud.named()) and bool(status["notices"]) == (driver != "noop")


def test_security_groups_that_are_turned_off_are_the_operators_choice(
    cloud, vms, monkeypatch, option
):
    option("enable_security_group", False)
    restart_with(cloud, monkeypatch, None)
    assert_sound(cloud)


def test_an_address_group_that_the_firewall_ignores_is_named(cloud, vms, monkeypatch):
    cloud.server.set_rules("db", [(22, "office")])
    cloud.server.update(vms["db"], groups=["db"])
    cloud.run(5)
    assert_sound(cloud)

    as_in_20 = lambda _, rule: rule.get("remote_group_id")  # noqa: E731
    monkeypatch.setattr(IptablesFirewallDriver, "_get_any_remote_group_id_in_rule", as_in_20)
    assert "admits anyone" in cloud.status()["why"] and cloud.named() == {vms["db"].device}


def test_a_mapped_bridge_with_an_uplink_breaks_the_replies_to_a_stateful_port(cloud, vms):
    cloud.server.segments["other"], cloud.server.mtus["other"] = ("flat", "other", None), 1400
    cloud.loop.mgr.bridge_mappings["other"] = "br-ex"
    cloud.kernel.add("br-ex", "bridge", up=True)
    cloud.server.add(port := Port(50, "other", ["web"]))
    cloud.kernel.add(port.device, master="br-ex", up=True, carrier=True)
    cloud.run(5)
    assert_sound(cloud)

    cloud.kernel.add("eth2", "veth", master="br-ex", up=True, carrier=True)
    assert "not the mapped br-ex" in cloud.status()["why"] and cloud.named() == {port.device}

    everything = {"direction": "ingress", "ethertype": "IPv4", "source_ip_prefix": "0.0.0.0/0"}
    cloud.loop.sg_agent.firewall.sg_rules["web"] = [everything]
    assert_sound(cloud)


@pytest.mark.parametrize(("stateless", "broken"), [("web", ["db"]), ("db", [])])
def test_a_stateless_port_breaks_its_neighbours_if_it_sorts_first(
    cloud, vms, monkeypatch, stateless, broken
):
    rules = {"direction": "ingress", "ethertype": "IPv4", "protocol": "udp", "stateful": False}
    monkeypatch.setattr("tests.model.server._as_rule", lambda *_: dict(rules))
    cloud.server.set_rules("db", [(1, None)])
    cloud.server.update(vms[stateless], groups=["db"])
    cloud.run(5)

    assert cloud.named() == {vms[name].device for name in broken}
    assert not broken or f"stateless [{vms['web'].device}]" in cloud.status()["why"]


def test_a_tunnel_needs_the_multicast_group_of_the_config(cloud, vms):
    cloud.loop.mgr.vxlan_mode = "multicast_flooding"
    assert "no multicast group, where it needs the group 224.0.0.1" in cloud.status()["why"]

    settings(VXLAN, group="224.0.0.1", number=1)(cloud.kernel, vms)
    assert_sound(cloud)


def test_an_ipv6_underlay_goes_by_ip6tables(cloud, option):
    option("local_ip", "2001:db8::1", "VXLAN")
    cloud.kernel.add_address("eth0", "2001:db8::1")
    cloud.restart()
    cloud.server.add_far_port(200, host="2001:db8::2")
    cloud.boot()
    cloud.run(30)
    assert_sound(cloud)

    cloud.kernel.netfilter.change("iptables", "filter", "-A INPUT -j DROP")
    assert not cloud.status()["why"]
    cloud.kernel.netfilter.change("ip6tables", "filter", "-A INPUT -j DROP")
    assert "of ip6tables drops the tunnels'" in cloud.status()["why"]


def test_a_host_with_one_nic_is_sound(cloud):
    cloud.loop.mgr.interface_mappings.update(flat="eth0", vlan="eth0")
    for network in ("net1", "vlan", "flat"):
        cloud.boot(1, network)
    cloud.run(30)

    assert cloud.kernel.addresses_of("brqflat")
    assert_sound(cloud)


def test_the_uplink_of_a_second_segment_is_named_and_not_repaired(cloud, vms):
    cloud.server.segments["net1"] = "vlan", "vlan", 9
    cloud.boot(1, "net1")
    cloud.run(30)
    assert_sound(cloud)

    cloud.kernel.delete(VXLAN)
    cloud.run(40)
    assert f"{VXLAN} is gone; disable and enable" in cloud.heartbeat()["scanner_why"]
    assert cloud.named() == {vms["web"].device, vms["db"].device}
    assert VXLAN not in cloud.kernel.links


def test_only_a_new_overflow_shows_that_the_neighbour_table_is_full(cloud, vms):
    def with_table(entries, overflows):
        cloud.kernel.neighbour_limits = [NeighbourTable("ipv4", entries, 1024, overflows)]
        return cloud.status()["why"]

    assert not with_table(5000, 7)  # permanent entries, and overflows of long ago
    assert "gc_thresh3" in with_table(1024, 8)
    assert not with_table(100, 8)
    cloud.run(301)
    assert not with_table(5000, 8)


def test_a_check_that_raises_is_named_and_holds_up_nothing(cloud, vms, monkeypatch):
    broken = CHECKS[0]._replace(find=lambda facts: 1 / 0)
    monkeypatch.setattr(checker, "CHECKS", (broken, *CHECKS[1:]))
    qdisc("db", "netem")(cloud.kernel, vms)
    (port,) = cloud.boot()
    cloud.run(40)

    assert port.status == "ACTIVE" and cloud.named() == {vms["db"].device}
    assert 'the check "carrier" has failed: division by zero' in cloud.status()["why"]


def test_a_program_that_hangs_is_named_and_is_not_run_again(cloud, vms, monkeypatch):
    threads = []
    monkeypatch.setattr(checker, "start_thread", lambda function, _: threads.append(function))
    cloud.run(1800)
    (port,) = cloud.boot()
    cloud.run(100)
    assert port.status == "ACTIVE" and "has hung" in cloud.heartbeat()["scanner_why"]

    (thread,) = threads
    thread()
    assert cloud.heartbeat()["scanner_sound"]


def test_a_table_that_cannot_be_read_is_listed_as_not_checked(cloud, vms):
    nft_table("")(cloud.kernel, vms)
    cloud.kernel.outputs["nft list chains"] = FileNotFoundError()
    cloud.kernel.netfilter.unprintable.add("mangle")
    status = cloud.status()

    assert status["unread"] == [
        "nft's own tables (the program is not installed)",
        "the mangle table of iptables (only nft can show it)",
    ]
    assert not status["why"]


def test_the_heartbeat_follows_the_nft_tables_and_an_idle_host_is_seldom_read(
    cloud, vms, monkeypatch
):
    rounds, run = [], checker._findings
    monkeypatch.setattr(checker, "_findings", lambda *a: rounds.append(a[0].name) or run(*a))
    cloud.run(3500)
    assert (rounds.count("LINKS"), rounds.count("RULES")) == (5, 1)

    nft_table("")(cloud.kernel, vms)
    cloud.run(10)
    assert "the policy of the chain forward" in cloud.heartbeat()["scanner_why"]


def test_a_listing_that_never_ends_is_stopped_and_is_only_not_checked(cloud, vms):
    cloud.kernel.outputs["iptables-save"] = NEVER_ENDS
    cloud.loop._scanner_daemon._upkeep.survey.others_changes += 1
    status = cloud.status()

    assert not status["why"] and "the tables of iptables (timeout" in str(status["unread"])


def whole(port, **changes):
    """Return a port as the server's message has it."""
    fields = {"id": port.id, "fixed_ips": [{"ip_address": port.address}]}
    return {**port.fields, **fields, "security_groups": port.groups, **changes}


@pytest.mark.parametrize(
    ("updates", "is_sound"),
    [
        ([{"name": "new"}], True),
        ([{"security_groups": ["web", "db"]}, {"name": "new", "security_groups": ["web"]}], True),
        ([{"security_groups": []}], False),
        ([{"allowed_address_pairs": []}, {}], False),
        ([{}, {"admin_state_up": False}], False),
        ([{"fixed_ips": None}], False),
    ],
)
def test_a_slow_server_fails_the_host_only_if_an_update_may_take_something_away(
    cloud, vms, updates, is_sound
):
    cloud.run(1)
    cloud.calls.delay = lambda call: 20
    for changes in updates:
        cloud.loop.rpc_callbacks.port_update(None, port=whole(vms["db"], **changes))
    cloud.run(25)
    status = cloud.status(vms["db"].id)

    assert status["server"]["why"] and (status["why"] is None) == is_sound
    assert status["ports"][0]["state"] == ("active" if is_sound else "waiting")


def test_a_slow_server_fails_the_host_while_a_group_waits_or_once_it_seems_gone(cloud, vms):
    cloud.run(1)
    cloud.calls.delay = lambda call: 100
    cloud.server.set_mtu("flat", 1400)
    cloud.run(20)
    assert not cloud.status()["why"]
    cloud.run(11)
    assert "has not answered for 31 s" in cloud.status()["why"]

    cloud.calls.delay = lambda call: 0.02
    cloud.run(200)
    cloud.calls.delay = lambda call: 100
    cloud.server.set_rules("web", [])
    cloud.run(8)
    assert "has not answered" in cloud.status()["why"]


def test_the_agent_is_alive_while_the_server_is_away_but_not_if_its_loop_stands(cloud, vms):
    reporter = cloud.loop._scanner_daemon._status.reporter
    cloud.calls.delay = lambda call: 1000
    cloud.boot()
    cloud.run(100)
    assert cloud.status()["stuck"] and not reporter.pulse()["hung"]

    cloud.clock.now += 40
    assert reporter.pulse()["hung"]


@pytest.mark.parametrize(
    ("change", "state", "words"),
    [
        ({"status": "BUILD"}, "impaired", "waiting for the network's DHCP agent"),
        ({"groups": ["db"]}, "impaired", "other security groups"),
        ({"host": "far"}, "unbound", f"the host far, and this agent's host is {HOST}"),
        ({"host": "far", "profile": {"migrating_to": HOST}}, "unbound", "migrating from far"),
    ],
)
def test_a_ports_view_asks_the_server_and_the_hosts_does_not(cloud, vms, change, state, words):
    vars(vms["db"]).update(change)
    assert_sound(cloud)
    assert not cloud.server.calls
    status = cloud.status(vms["db"].id)

    assert status["ports"][0]["state"] == state and words in status["ports"][0]["why"]
    assert not status["why"] and set(cloud.server.calls) == {"read"}


def test_a_deleted_port_is_known_once_the_server_has_answered(cloud, vms):
    del cloud.server.ports[vms["db"].device]
    cloud.server.fails["read"] = 1
    (row,) = cloud.status(vms["db"].id)["ports"]
    assert row["state"] == "active" and "could not be read" in row["server"]["why"]

    assert cloud.status(vms["db"].id)["ports"][0]["why"] == "the server has deleted its port"
    assert cloud.named() == {vms["db"].device}
