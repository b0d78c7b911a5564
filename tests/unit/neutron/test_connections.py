"""Which connections are cut."""

import ipaddress

import pytest

from scanner.netlink.netfilter import Flow
from scanner.neutron.firewall.conntrack import CleanUp, sift
from scanner.neutron.firewall.flows import Guest, Judge

ZONE, VM, HOST, FAR = 4097, "10.0.0.1", "10.0.0.254", "10.9.0.1"
NEAR, VIP = "10.0.0.3", "10.7.0.9"
TCP, UDP = 6, 17
INGRESS = [
    "-m state --state RELATED,ESTABLISHED -j RETURN",
    "-p tcp -m tcp --dport 20:22 -j RETURN",
    "-p udp -m set --match-set NIPv4far src -j RETURN",
    "-j neutron-linuxbri-sg-fallback",
]
EGRESS = ["-d 10.5.0.0/16 -p tcp -j RETURN", "-j neutron-linuxbri-sg-fallback"]


def is_cut(
    source, destination, protocol=TCP, port=80, zone=ZONE, ingress=INGRESS, pairs=(), **facts
):
    guest = Guest(ZONE, [VM], pairs, ingress and {"iptables": [ingress, EGRESS]}, **facts)
    guests = [guest, Guest(ZONE, [NEAR], (), None)]
    ends = (ipaddress.ip_address(end).packed for end in (source, destination))
    flow = Flow(zone, protocol, *ends, 40000, port, None, None)
    return Judge(guests, {"NIPv4far": ["10.3.0.0/24"]}, [HOST]).is_forbidden(flow)


@pytest.mark.parametrize(
    ("allowed", "forbidden"),
    [
        ((FAR, VM, TCP, 20), (FAR, VM, TCP, 19)),
        ((FAR, VM, TCP, 22), (FAR, VM, TCP, 23)),
        ((FAR, VM, TCP, 22), (FAR, VM, UDP, 22)),
        (("10.3.0.4", VM, UDP), (FAR, VM, UDP)),
        ((VM, "10.5.0.1"), (VM, "10.6.0.1")),
    ],
)
def test_a_connection_is_judged_by_its_first_packet(allowed, forbidden):
    assert not is_cut(*allowed) and is_cut(*forbidden)


def test_the_hosts_own_connections_and_other_networks_live_on():
    assert not is_cut(HOST, VM) and not is_cut(VM, HOST)
    assert not is_cut(FAR, VM, zone=ZONE + 1) and not is_cut(FAR, "10.0.0.2")


@pytest.mark.parametrize("ingress", [None, ["-m u32 --u32 0=0 -j DROP"]])
def test_on_any_doubt_a_connection_lives_on(ingress):
    assert not is_cut(FAR, VM, ingress=ingress)


@pytest.mark.parametrize("pair", ["10.7.0.9", "10.7.0.0/24"])
def test_an_address_pair_counts_as_the_ports(pair):
    assert is_cut(FAR, "10.7.0.9", pairs=[pair])
    assert not is_cut(FAR, "10.7.0.9", port=22, pairs=[pair])


@pytest.mark.parametrize("pair", [VIP, "10.7.0.0/24"])
def test_a_pair_may_be_in_use_elsewhere_if_another_port_explains_the_connection(pair):
    assert not is_cut(NEAR, VIP, pairs=[pair])
    assert not is_cut(FAR, VIP, pairs=[pair], is_beside_unfiltered=True)


def test_a_revoked_rule_cuts_a_neighbours_connection_to_a_pair_all_the_same():
    assert is_cut(NEAR, VIP, pairs=[VIP], has_lost_a_rule=True)


PORTS = [{"fixed_ips": [f"10.0.0.{number}", f"2001:db8::{number}"]} for number in range(1, 21)]


@pytest.mark.parametrize(
    ("family", "direction", "remote", "connection"),
    [
        ("IPv4", "ingress", [FAR], f"{FAR} 10.0.0.3"),
        ("IPv4", "egress", [FAR], f"10.0.0.3 {FAR}"),
        ("IPv4", "ingress", [], "* 10.0.0.3"),
        ("IPv4", "egress", ["10.9.0.0/24"], "10.0.0.3 *"),
        ("IPv6", "ingress", ["2001:DB8:0::99"], "2001:db8::99 2001:db8::3"),
    ],
)
def test_a_clean_up_keeps_only_the_ports_with_a_connection(family, direction, remote, connection):
    clean_up = CleanUp(PORTS, {"ethertype": family, "direction": direction}, remote)

    kept = sift([clean_up], lambda _, pairs: list(pairs & {connection}))

    assert kept == [clean_up._replace(ports=[PORTS[2]])]
    assert sift([clean_up], lambda *_: []) == []


def test_a_few_commands_are_not_worth_a_look():
    clean_up = CleanUp(PORTS[:2], {"ethertype": "IPv4", "direction": "ingress"}, [FAR])

    assert sift([clean_up], pytest.fail) == [clean_up]
