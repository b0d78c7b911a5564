"""A drop that `status` calls certain is one that the kernel makes, in seeded sets of rules."""

import contextlib
import random
import select
import socket
import subprocess
from types import SimpleNamespace

import pytest

from scanner.netlink import namespace, netfilter
from scanner.netlink.queries import Queries, Tunnel
from scanner.neutron.common import root
from scanner.neutron.status.checks import others, rulesets
from tests.functional.host import Neighbour

HERE, THERE, PORT = "198.51.100.1", "198.51.100.2", 8472
# Each as iptables and as nft have it.
MATCHES = [
    *[("", "")] * 4,
    ("-p udp --dport 8472", "udp dport 8472"),
    ("-p udp ! --dport 8472", "udp dport != 8472"),
    ("-p udp --dport 8000:9000", "udp dport 8000-9000"),
    ("-p udp -m multiport --dports 53,67", "udp dport { 53, 67 }"),
    ("-p udp --sport 1:65535", "udp sport 1-65535"),
    ("-p tcp --dport 8472", "tcp dport 8472"),
    ("! -p udp", "meta l4proto != udp"),
    ("-p icmp", "ip protocol icmp"),
    ("-i lo", "iif lo"),
    ("! -i lo", 'iifname != "lo"'),
    ("-i und+", 'iifname "und*"'),
    ("-i eth9", 'iifname { "eth9", "eth8" }'),
    (f"-s {THERE}", f"ip saddr {THERE}"),
    ("-s 10.0.0.0/8", "ip saddr 10.0.0.0/8"),
    ("-d 198.51.100.0/24", "ip daddr 198.51.100.0/24"),
    (f"! -d {HERE}", f"ip daddr != {HERE}"),
    ("-m state --state ESTABLISHED,RELATED", "ct state established,related"),
    ("-m conntrack --ctstate NEW", "ct state new"),
    ("-m conntrack ! --ctstate NEW", "ct state != new"),
]
VERDICTS = [*[("-j DROP", "drop")] * 3, ("-j ACCEPT", "accept"), ("-j RETURN", "return"), ("", "")]
JUMPS = [("-j sub", "jump sub"), ("-j sub", "jump sub"), ("-g sub", "goto sub")]


def run(command, text=None, seconds=None):
    return subprocess.run(command, input=text, text=True, check=True, capture_output=True).stdout


@pytest.fixture
def arrives(host, monkeypatch):
    monkeypatch.setattr(root, "execute", run)
    with contextlib.closing(Neighbour("far")) as far, socket.socket(type=socket.SOCK_DGRAM) as ear:
        run(["sh", "-ec", f"""
            ip link add under up type veth peer name far netns far
            ip address add {HERE}/24 dev under
            ip -n far address add {THERE}/24 dev far
            ip -n far link set far up"""])  # fmt: skip
        ear.bind((HERE, PORT))

        def send(patience=0.02):
            with namespace.inside(far.path, lambda: socket.socket(type=socket.SOCK_DGRAM)) as mouth:
                mouth.sendto(b"x", (HERE, PORT))
            return bool(select.select([ear], [], [], patience)[0] and ear.recv(9))

        assert send(30)
        yield send


def load(kind, policy, chains):
    if kind == "iptables":
        rules = [f"-A {c} {m[0]} {v[0]}" for c in chains for m, v in chains[c]]
        lines = ["*filter", f":INPUT {policy}", ":sub -", *rules, "COMMIT", ""]
        return run(["iptables-restore"], "\n".join(lines))
    rules = [f"add rule inet fw {c} {m[1]} counter {v[1]}" for c in chains for m, v in chains[c]]
    hook = f"type filter hook input priority 0; policy {policy.lower()};"
    made = ["add table inet fw", f"add chain inet fw INPUT {{ {hook} }}", "add chain inet fw sub"]
    return run(["nft", "-f", "-"], "\n".join(["flush ruleset", *made, *rules, ""]))


def findings():
    tunnel = Tunnel(HERE, PORT, False)
    segment = SimpleNamespace(tunnel=tunnel, local_ip=HERE, parent="under", taps=["tap0"])
    read = rulesets.read_nft({"iptables"})
    assert not read.unread
    facts = SimpleNamespace(segments=[segment], tables=read.tables, unread=[], firewall=None)
    return list(others.tunnels(facts))


@pytest.mark.newest_only
@pytest.mark.parametrize("kind", ["iptables", "nft"])
def test_no_packet_gets_past_a_drop_that_is_called_certain(arrives, kind):
    choose, named, dropped = random.Random(kind), 0, 0
    for _ in range(120):
        chains = {
            chain: [
                (choose.choice(MATCHES), choose.choice(ends)) for _ in range(choose.randrange(5))
            ]
            for chain, ends in (("INPUT", VERDICTS + JUMPS), ("sub", VERDICTS))
        }
        load(kind, policy := choose.choice(["ACCEPT", "DROP"]), chains)
        found, has_arrived = findings(), arrives()
        named, dropped = named + bool(found), dropped + (not has_arrived)

        assert not (found and has_arrived), (policy, chains)
    assert named > dropped / 2 > 15


@pytest.mark.parametrize(
    "rule",
    [
        "ip6 saddr != 2001:db8::/32 drop",
        "ip6 nexthdr udp drop",
        "ip6 nexthdr != icmpv6 drop",
        "tcp dport 23 jump { counter; drop; }",
    ],
)
def test_a_drop_for_ipv6_or_in_a_nameless_chain_is_not_taken_for_the_tunnels(arrives, rule):
    load("nft", "ACCEPT", {})
    run(["nft", f"add rule inet fw INPUT {rule}"])

    assert arrives(30) and not findings()


def test_an_operators_chain_may_be_called_neutron_something(arrives):
    rules = "-N neutron-vxlan", "-A INPUT -j neutron-vxlan", "-A INPUT -p udp -j DROP"
    for rule in rules:
        run(["iptables", *rule.split()])
    assert findings() and not arrives()

    run(["iptables", "-A", "neutron-vxlan", "-j", "ACCEPT"])
    assert arrives(30) and not findings()


@pytest.mark.parametrize(("table", "is_heard"), [("inet filter", True), ("ip filter", False)])
def test_a_table_that_wakes_is_heard_of_unless_iptables_announces_it_anyway(host, table, is_heard):
    run(["nft", f"add table {table} {{ flags dormant; }}"])
    with contextlib.closing(netfilter.Notices(netfilter.listen().detach())) as notices:
        run(["nft", f"add table {table}"])

        assert bool(notices.read()[0].keys() - {netfilter.OTHER_WRITE}) == is_heard


def test_a_dormant_table_drops_nothing_and_an_odd_name_is_never_passed_to_nft(arrives, monkeypatch):
    load("nft", "DROP", {})
    assert findings() and not arrives()
    run(["nft", "add table inet fw { flags dormant; }"])
    assert not findings() and arrives(30)

    listed, commands = run(["nft", "list", "chains"]).replace(" fw ", " a;b "), []
    monkeypatch.setattr(root, "execute", lambda command: commands.append(command) or listed)
    assert "not safe" in str(rulesets.read_nft(()).unread) and len(commands) == 1


def test_the_kernel_answers_about_routes_altnames_tunnels_and_its_neighbours(arrives):
    run(["sh", "-ec", """
        ip address add 2001:db8::1/64 dev under nodad
        ip route add unreachable 2001:db8::9
        ip route add blackhole 198.51.100.9
        ip link property add under altname a-name-of-over-fifteen-bytes
        ip link add four type vxlan id 4 group 239.1.1.1 dev under dstport 1
        ip link add six type vxlan id 6 group ff05::1 dev under dstport 2"""])  # fmt: skip
    with contextlib.closing(Queries()) as queries:
        ends = {HERE: [THERE, "198.51.100.9", "192.0.2.1"]}
        ends["2001:db8::1"] = ["2001:db8::2", "2001:db8::9", "2001:db8:1::1"]
        for start, others_ends in ends.items():
            assert [queries.has_route(start, end) for end in others_ends] == [True, False, False]
        names = "a-name-of-over-fifteen-bytes", "under", "none"
        assert list(map(queries.real_name, names)) == ["under", "under", "none"]
        tunnels = {(x.number, x.group) for x in queries.link_settings() if x.link.kind == "vxlan"}
        assert tunnels == {(4, "239.1.1.1"), (6, "ff05::1")}
        ipv4, ipv6 = queries.neighbour_tables()
    assert f"thresh3 {ipv4.limit} " in run(["ip", "-4", "ntable"]) and ipv6.family == "ipv6"
    assert ipv4.entries >= 2  # ours, and the far end's
