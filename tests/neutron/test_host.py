"""The looks and the remedies, on the real kernel and the real iptables, ebtables and ipset."""

import contextlib
import itertools
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest
from neutron.agent.linux import iptables_firewall
from neutron_lib import constants
from oslo_config import cfg

from scanner.netlink.netfilter import OTHER_WRITE, Notice, Notices, listen
from scanner.netlink.queries import Entry, Queries, Tunnel
from scanner.netlink.routing import Routing
from scanner.neutron.firewall import saved
from scanner.neutron.firewall.names import IPTABLES
from scanner.neutron.host import kernel
from scanner.neutron.host.compare.sets import in_sets
from scanner.neutron.host.compare.tables import in_tables
from scanner.neutron.host.remedies import Remedies
from scanner.neutron.host.state import Guests
from scanner.neutron.host.tables import Tables
from scanner.neutron.host.wanted import Wanted, sets
from tests.neutron.bench import mend, run
from tests.neutron.stack import KINDS
from tests.neutron.test_anti_spoofing import PORTS, ours, port, programs

__all__ = ["ours", "programs"]
__test__ = "linuxbridge" in KINDS

TAP, MAC = "tap01234567-89", "fa:16:3e:00:00:01"
GUESTS = Guests({TAP: "brqnet"}, [], [])


def rule(family="IPv4", direction="ingress", **fields):
    return {"ethertype": family, "direction": direction, **fields}


def ports(protocol, low, high):
    return {"protocol": protocol, "port_range_min": low, "port_range_max": high}


@pytest.fixture
def firewall(programs, tmp_path, monkeypatch):
    """Neutron's own. `filter_with` gives it one port."""
    from neutron.agent import securitygroups_rpc  # noqa: F401
    from neutron.agent.linux import ip_conntrack

    def filter_with(rules, pairs=(), members=()):
        fields = {"fixed_ips": ["10.0.0.1", "2001:db8::1"], "network_id": "net"}
        fields["allowed_address_pairs"] = [{"ip_address": a, "mac_address": MAC} for a in pairs]
        with made.defer_apply():
            made.update_security_group_rules("group", rules)
            made.update_security_group_members("far", {"IPv4": [(a, None) for a in members]})
            made.prepare_port_filter(port(TAP, security_groups=["group"], **fields))

    monkeypatch.setattr(ip_conntrack, "CONTRACK_MGRS", {})
    cfg.CONF.set_override("lock_path", str(tmp_path), "oslo_concurrency")
    made = iptables_firewall.IptablesFirewallDriver()
    made.filter_with = filter_with
    yield made
    cfg.CONF.clear_override("lock_path", "oslo_concurrency")


def differences(program, wanted):
    found = Tables(program, True, False, time.monotonic).read(wanted, 0)
    return list(in_tables(program, wanted, found, GUESTS))


def wanted_of(firewall, program):
    return Wanted(None, None, None, True).iptables(firewall, program)


@pytest.mark.each_release
def test_the_kernels_spelling_of_any_rule_of_neutrons_is_no_difference(firewall):
    names = [name for name in constants.IP_PROTOCOL_MAP if "icmp" not in name]
    kinds = [{"protocol": str(protocol)} for protocol in (*names, *range(256)) if protocol != 58]
    for protocol in ("tcp", "udp", "sctp", "dccp", "udplite", "6"):
        kinds += [ports(protocol, *ends) for ends in [(22, 22), (1, 65535), (0, 65535), (5, 9)]]
    rules = [rule(family, **kind) for family in ("IPv4", "IPv6") for kind in kinds]
    for kind in itertools.product((0, 8, 128, 255), (None, 0, 255)):
        rules += [rule(**ports("icmp", *kind)), rule("IPv6", **ports("icmp", *kind))]
    for prefix in ("10.1.2.3/8", "10.1.2.3", "0.0.0.0/0", "2001:DB8:0::5/64", "::ffff:1.2.3.4/128"):
        rules.append(rule("IPv6" if ":" in prefix else "IPv4", source_ip_prefix=prefix))
    rules.append(rule(remote_group_id="far", **ports("tcp", 5, 9)))
    members = ["10.3.0.1", "10.4.0.9/16", "0.0.0.0/0"]
    firewall.filter_with(rules, ["10.7.0.5/24", "0.0.0.0/0", "2001:db8:7::5/64"], members)

    for program in IPTABLES:
        assert differences(program, wanted_of(firewall, program)) == []
    found = saved.parse_sets(saved.save_sets(sets(firewall)))
    assert list(in_sets(sets(firewall), found, {})) == [] != list(found)


@pytest.mark.parametrize(
    "harm",
    [
        "for table in filter raw nat; do iptables -t $table -F; iptables -t $table -X; done",
        "iptables -R $chain 2 -j ACCEPT",
        "iptables -N $chain-x; iptables -A $chain-x -j DROP; iptables -I $chain -j $chain-x",
        "iptables -D FORWARD 2",
        "iptables -D FORWARD 1; iptables -A FORWARD -j neutron-filter-top",
    ],
)
def test_iptables_ends_as_neutron_left_it(firewall, harm):
    firewall.filter_with([rule(**ports("tcp", 22, 22))])
    wanted, listing = wanted_of(firewall, "iptables"), "iptables-save | grep '^[-:]' | sort -sk2,2"
    before = run(listing)
    run(f"chain={firewall.iptables.wrap_name}-i{TAP[3:13]}; {harm}")
    mend(differences("iptables", wanted))

    assert run(listing) == before and not differences("iptables", wanted)


@pytest.mark.each_release
@pytest.mark.parametrize(
    "harm",
    [
        "-F",
        "-F; $ebtables -X",
        "-F neutronMAC-tap3",
        "-I neutronARP-tap0 -j ACCEPT",
        "-I PREROUTING -j ACCEPT; $ebtables -I PREROUTING -s 02:00:00:00:00:66 -j DROP",
        "-N neutronMAC-tap6 -P DROP; $ebtables -I PREROUTING -i tap6 -j neutronMAC-tap6",
    ],
)
def test_anti_spoofing_is_found_whole_and_is_mended(ours, harm):
    for number, fields in enumerate(PORTS):
        ours.setup_arp_spoofing_protection(f"tap{number}", port(f"tap{number}", **fields))
    wanted = Wanted(ours, None, None, ours).ebtables(ours.protected)
    before, _ = saved.read_tables("ebtables", is_nft=True)
    assert not differences("ebtables", wanted)
    run(f"ebtables='ebtables -t nat'; $ebtables {harm}")
    found = differences("ebtables", wanted)
    assert found
    mend(found, ours)

    after, _ = saved.read_tables("ebtables", is_nft=True)
    assert not differences("ebtables", wanted) and after["nat"].keys() == before["nat"].keys()
    if "66" in harm:
        assert "66 -j DROP" in after["nat"]["PREROUTING"][0]
        assert after["nat"]["PREROUTING"][-1] == "-j ACCEPT"


def test_a_table_with_a_rule_of_nfts_own_is_not_taken_for_empty(firewall):
    firewall.filter_with([])
    run("nft add rule ip filter INPUT 'ct state vmap { invalid : drop }'")
    (found,) = differences("iptables", wanted_of(firewall, "iptables"))

    assert "cannot be read" in found.what and not found.remedy
    assert saved.read_chains("iptables", "filter", {"INPUT"}) is None


def test_a_native_base_chain_beside_neutrons_is_no_difference_and_stops_no_repair(firewall):
    firewall.filter_with([])
    run("nft 'add chain ip filter own { type filter hook forward priority 5; }'")
    wanted = wanted_of(firewall, "iptables")
    assert not differences("iptables", wanted)

    run("iptables -F FORWARD")
    mend(differences("iptables", wanted))
    assert "neutron-filter-top" in run("iptables -S FORWARD")


@pytest.mark.parametrize("text", ["office\n", 'a "b\nCOMMIT\n*raw\n-A c', "d\\\n\re\u2028'"])
def test_a_newline_in_another_programs_comment_hides_no_rule(firewall, text):
    firewall.filter_with([])
    run("iptables -I FORWARD -s 10.9.0.1 -j ACCEPT")
    for chain in ("INPUT", "FORWARD 2"):
        words = f"iptables -I {chain} -s 10.9.0.2 -j DROP -m comment --comment".split()
        subprocess.run([*words, text], check=True)
    (found,) = differences("iptables", wanted_of(firewall, "iptables"))

    assert "undo a block" in found.advice and not found.remedy
    assert len(saved.read_chains("iptables", "filter", {"FORWARD"})["FORWARD"]) == 4


@pytest.mark.parametrize(
    ("command", "is_heard"),
    [
        ("nft 'add element inet fw bans { 192.0.2.1 }'", True),
        ("ebtables -A FORWARD --among-src fa:16:3e:00:00:01,fa:16:3e:00:00:02 -j DROP", False),
        ("printf '*filter\\n-S INPUT\\nCOMMIT\\n' | iptables-restore --noflush", False),
    ],
)
def test_a_write_to_a_set_alone_is_heard_of(host, command, is_heard):
    run("iptables -A INPUT; nft 'add table inet fw; add set inet fw bans { type ipv4_addr; }'")
    with contextlib.closing(Notices(listen().detach())) as notices:
        run(command)

        assert (OTHER_WRITE in notices.read()[0]) == is_heard


def test_the_kernel_tells_which_chains_changed_and_a_few_are_listed_alone(firewall, programs):
    firewall.filter_with([])
    wanted, tables = wanted_of(firewall, "iptables"), Tables("iptables", True, True, time.monotonic)
    tables.read(wanted, 0)
    with contextlib.closing(kernel.Kernel().listen()) as notices:
        run("iptables -N a; iptables -A a -j ACCEPT; iptables -I FORWARD -j a; ebtables -N b")
        changes, were_lost = notices.read()
    for notice, writer in changes.items():
        tables.hear(notice, writer)
    programs.run.clear()
    (found,) = in_tables("iptables", wanted, tables.read(wanted, 0), GUESTS)

    assert Notice("ebtables", "filter", "b") in changes and not were_lost
    assert '"-j a" above Neutron\'s rules; last written by iptables (pid ' in found.what
    assert {command[0] for command, _ in programs.run} == {"iptables-restore"}


def test_every_kind_of_address_and_route_is_seen_and_a_link_local_one_is_not(host):
    ways = [
        "ip address add 10.1.0.1/24 dev $link",
        "ip address add 2001:db8::1/64 dev $link",
        "ip route add 10.2.0.0/16 dev $link table 7",
        "ip -6 route add 2001:db8:2::/64 via fe80::1 dev $link",
        "ip route add 10.3.0.0/16 nexthop dev link0 nexthop dev $link",
        "ip address add 2001:db8:3::1/64 dev $link valid_lft 99 preferred_lft 99",
        "true",
    ]
    with contextlib.closing(Routing()) as running:
        running.read()
        for number, way in enumerate(ways):
            run(f"link=link{number}; ip link add $link up type bridge; {way}")
        with contextlib.closing(Routing()) as fresh:
            for uses in (running.read(), fresh.read()):
                seen = {(socket.if_indextoname(use.ifindex), use.is_learnt) for use in uses}
                assert seen - {("lo", False)} == {(f"link{n}", n == 5) for n in range(6)}


def test_a_tunnel_its_entries_and_a_taps_limits_are_read_and_mended(host, programs):
    run("ip link add vx up type vxlan id 5 local 10.0.0.1 dstport 4789 proxy")
    ifindex, remedies = host.link("vx").ifindex, Remedies(SimpleNamespace(), None, None)
    flooding = {Entry("00:00:00:00:00:00", f"10.0.0.{number}") for number in (2, 3)}
    entries = {Entry(MAC, "10.0.0.2"), Entry(MAC, "10.9.0.1", True), Entry(MAC, "fd00::1", True)}
    run(f"bridge fdb add {MAC} dev vx dst 10.0.0.9 dynamic; tc qdisc add dev vx ingress")
    with contextlib.closing(Queries()) as queries:
        assert queries.tunnel(ifindex) == Tunnel("10.0.0.1", 4789, True)
        assert not queries.entries(ifindex) and not queries.qdiscs()
        remedies.add_entries("vx", entries | flooding)
        assert queries.entries(ifindex) == entries | flooding
        remedies.delete_entries("vx", {*entries, min(flooding)})
        assert queries.entries(ifindex) == {max(flooding)}

        run("tc qdisc add dev vx root tbf rate 1mbit burst 9k latency 9ms")
        run("tc filter add dev vx parent ffff: u32 match u32 0 0")
        assert queries.qdiscs() == {ifindex: {"root": "tbf", "ingress": "ingress"}}
