"""Which of Neutron's own cuts are left out."""

import pytest

from scanner.neutron.firewall.conntrack import CleanUp, sift

FAR = "10.9.0.1"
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


@pytest.mark.parametrize(("count", "left"), [(10, 1), (11, 0)])
def test_more_than_ten_are(count, left):
    clean_up = CleanUp(PORTS[:count], {"ethertype": "IPv6", "direction": "ingress"}, [])
    asked = []

    kept = sift([clean_up], lambda family, _: asked.append(family) or [])

    assert (len(kept), asked) == (left, [] if left else ["ipv6"])


@pytest.mark.parametrize(("port", "is_kept"), [({"fixed_ips": ["10.0.0.0/24"]}, True), ({}, False)])
def test_a_command_that_may_match_anything_stays(port, is_kept):
    clean_up = CleanUp([*PORTS, port], {"ethertype": "IPv4", "direction": "ingress"}, [])

    assert sift([clean_up], lambda *_: []) == [clean_up._replace(ports=[port])] * is_kept
