"""A connection is cut only if no way through its bridge would let its first packet pass."""

import pytest

from scanner.netlink.connections import Flow
from scanner.neutron.firewall.judge import Judge, Port
from tests.unit.neutron.rules import guest, packed, tcp

A, B, VIP, FAR = "10.0.0.1", "10.0.0.2", "10.0.0.100", "192.0.2.9"
A6, FAR6 = "2001:db8::1", "2001:db8:9::9"
UPLINK, ANYTHING = Port("uplink"), ["-j RETURN"]
SETS = {"here": [A], "far": [B, FAR], "range": ["10.9.0.0/16", "192.0.2.0/24"]}
SSH, PING = tcp(FAR, A), Flow(1, packed(FAR), packed(A), icmp_type=8, icmp_code=0)
CUT, IN_DOUBT = ("a", True), ("a", False)


@pytest.mark.parametrize(
    ("rule", "flow", "is_allowed"),
    [
        ("", SSH, True),
        ("-p tcp", SSH, True),
        ("-p udp", SSH, False),
        ("-p tcp --dport 22", SSH, True),
        ("-p tcp --dport 21", SSH, False),
        ("-p tcp --dport 23", SSH, False),
        ("-p tcp --dports 22:30", SSH, True),
        ("-p tcp --dports 10:22", SSH, True),
        ("-p tcp --dports 10:21", SSH, False),
        ("-p tcp --sport 40000", SSH, True),
        ("-p tcp --sport 22", SSH, False),
        ("-s 192.0.2.0/24", SSH, True),
        (f"-s {A}", SSH, False),
        (f"-d {A}", SSH, True),
        (f"-d {FAR}", SSH, False),
        ("--match-set far src", SSH, True),
        ("--match-set range src", SSH, True),
        ("--match-set here src", SSH, False),
        ("--match-set here dst", SSH, True),
        ("--match-set range dst", SSH, False),
        ("-p icmp --icmp-type 8", PING, True),
        ("-p icmp --icmp-type 8/0", PING, True),
        ("-p icmp --icmp-type any", PING, True),
        ("-p icmp --icmp-type 8/1", PING, False),
        ("-p icmp --icmp-type 0", PING, False),
        ("-p tcp --dport 22", PING, False),
        # What cannot be read may match, unless another of its options does not.
        ("--match-set unknown src", SSH, True),
        ("-p no-such-protocol", SSH, True),
        ("--icmp-type 3", SSH, True),
        ("--ttl-eq 3", PING, True),
        ("--name here", SSH, True),
        ("-m time -p udp", SSH, False),
    ],
)
def test_one_rule(rule, flow, is_allowed):
    judge = Judge([guest("a", A, [f"{rule} -j RETURN"]), UPLINK], SETS, is_routed=False)

    assert judge.verdict(flow) == (None if is_allowed else CUT)


@pytest.mark.parametrize(
    ("rules", "verdict"),
    [
        (["-p tcp -j DROP", "-j RETURN"], CUT),
        (["-p udp -j DROP", "-j RETURN"], None),
        (["-m time -j DROP", "-j RETURN"], None),
        (["-j LOG", "-p tcp", "-j RETURN"], None),
    ],
)
def test_the_first_rule_that_decides_counts(rules, verdict):
    assert Judge([guest("a", A, rules), UPLINK], {}, is_routed=False).verdict(SSH) == verdict


CLOSED = guest("a", A, egress=[], pairs=[VIP])
ROUTER = guest("a", A, egress=[], pairs=["10.0.0.0/8"])
ANY_SOURCE = {"iptables": {"o": ANYTHING, "s": ["--mac-source a:0:0:0:0:1 -j RETURN"]}}
CLOSED_TO_ANY = {"iptables": {"o": ["-j DROP"], "s": ["-j RETURN"]}}
CLOSED_TO_ANY6 = {"ip6tables": CLOSED_TO_ANY["iptables"]}
BRIDGES = {
    "in to a fixed address": ([CLOSED, UPLINK], SSH, CUT),
    "out from a fixed address": ([CLOSED], tcp(A, FAR), CUT),
    "out by the only uplink": ([CLOSED, UPLINK], tcp(A, FAR), CUT),
    "out, but it may only cross the bridge": ([CLOSED, UPLINK, Port("b")], tcp(A, FAR), IN_DOUBT),
    "out and allowed": ([guest("a", A), UPLINK], tcp(A, FAR), None),
    "in, but not under review": ([CLOSED._replace(is_reviewed=False), UPLINK], SSH, None),
    "out, but not under review": ([CLOSED._replace(is_reviewed=False)], tcp(A, FAR), None),
    "between others": ([CLOSED, UPLINK], tcp(FAR, B), None),
    "a fixed address is its port's alone": ([CLOSED, UPLINK, Port("b")], SSH, CUT),
    "and not a pair's": ([CLOSED, guest("b", B, ANYTHING, pairs=[A]), UPLINK], SSH, CUT),
    "nor a range's": ([ROUTER, guest("b", B, ANYTHING), UPLINK], tcp(FAR, B), None),
    "in to a pair": ([CLOSED, UPLINK], tcp(FAR, VIP), CUT),
    "in to a range": ([ROUTER, UPLINK], tcp(FAR, VIP), CUT),
    "a standby, whose VIP another port serves": (
        [CLOSED, guest("b", B, ANYTHING, pairs=[VIP]), UPLINK],
        tcp(FAR, VIP),
        IN_DOUBT,
    ),
    "a standby, whose VIP is on another host": (
        [CLOSED, guest("b", B), UPLINK],
        tcp(B, VIP),
        IN_DOUBT,
    ),
    "a balancer may have kept its source": (
        [CLOSED, guest("b", B, ANYTHING), Port("balancer")],
        tcp(A, B),
        IN_DOUBT,
    ),
    "a port that may use any source may have too": (
        [CLOSED, guest("b", B, ANYTHING), Port("c", rules=ANY_SOURCE)],
        tcp(A, B),
        IN_DOUBT,
    ),
    "but not one with anti-spoofing": (
        [CLOSED, guest("b", B, ANYTHING), guest("c", "10.0.0.3")],
        tcp(A, B),
        CUT,
    ),
    "unless that has a hole": (
        [CLOSED, guest("b", B, ANYTHING), guest("c", "10.0.0.3", egress=[], has_hole=True)],
        tcp(A, B),
        IN_DOUBT,
    ),
    "its own rules have a hole": ([CLOSED._replace(has_hole=True), UPLINK], SSH, IN_DOUBT),
    "out to its own range": ([guest("a", A, pairs=["10.0.0.0/8"]), UPLINK], tcp(A, VIP), None),
    "in from its own range": (
        [guest("a", A, ANYTHING, [], ["10.0.0.0/8"]), UPLINK],
        tcp(VIP, A),
        None,
    ),
    "out from any IPv4 source": ([Port("a", [], CLOSED_TO_ANY, True)], tcp(B, FAR), CUT),
    "out from any IPv6 source": ([Port("a", [], CLOSED_TO_ANY6, True)], tcp(A6, FAR6), CUT),
    "in over IPv6": ([guest("a", A6), UPLINK], tcp(FAR6, A6), CUT),
    "to the host's link-local address": ([guest("a", A6, egress=[])], tcp(A6, "fe80::1"), IN_DOUBT),
    "multicast": ([CLOSED], tcp(A, "224.0.0.18"), None),
    "broadcast": ([CLOSED], tcp(A, "255.255.255.255"), None),
}


@pytest.mark.parametrize("case", BRIDGES)
def test_the_ways_through_a_bridge(case):
    ports, flow, verdict = BRIDGES[case]

    assert Judge(ports, {}, is_routed=False).verdict(flow) == verdict


@pytest.mark.parametrize(("flow", "verdict"), [(tcp(A, FAR), IN_DOUBT), (SSH, CUT)])
def test_a_host_that_routes_is_a_way_to_any_address_but_a_ports(flow, verdict):
    assert Judge([CLOSED, UPLINK], {}, is_routed=True).verdict(flow) == verdict
