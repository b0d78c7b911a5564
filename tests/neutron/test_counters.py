"""A port's rules in words, and the counts of what they drop, on Neutron's firewall."""

import contextlib
import json

import pytest

from scanner.netlink import netfilter
from scanner.neutron.common import root
from scanner.neutron.firewall import counters, spelling
from scanner.neutron.status import rules
from tests.neutron.frames import Wire, arp_request, guest
from tests.neutron.stack import KINDS
from tests.neutron.test_anti_spoofing import ours, port, programs
from tests.neutron.test_host import MAC, TAP, firewall, ports, rule, run

__all__ = ["firewall", "ours", "programs"]
__test__ = "linuxbridge" in KINDS

WORDS = {
    "ingress IPv4 tcp 22 from 10.1.0.0/16": rule(
        **ports("tcp", 22, 22), source_ip_prefix="10.1.0.0/16"
    ),
    "egress IPv6 udp 5-9 to anywhere": rule("IPv6", "egress", **ports("udp", 5, 9)),
    "ingress IPv6 ipv6-icmp type 128 code 0 from anywhere": rule("IPv6", **ports("icmp", 128, 0)),
    "ingress IPv4 protocol 112 from the group far": rule(protocol="112", remote_group_id="far"),
    "egress IPv4 any protocol to the address group far": rule(
        direction="egress", remote_address_group_id="far"
    ),
}


@pytest.mark.each_release
@pytest.mark.parametrize("has_ipsets", [True, False])
def test_each_rule_has_its_words_and_the_kernels_rules(firewall, has_ipsets):
    firewall.enable_ipset = has_ipsets
    firewall.filter_with([dict(each) for each in WORDS.values()], members=["10.3.0.1", "10.3.0.2"])
    told = json.loads(json.dumps(rules.of_port(TAP, firewall, port(TAP), False)))

    assert [each["text"] for each in told["rules"]] == list(WORDS)
    assert (told["groups"], told["macs"], told["addresses"]) == (["group"], [MAC], ["10.0.0.1"])
    for each in told["rules"]:
        program = "iptables" if each["ethertype"] == "IPv4" else "ip6tables"
        lines = run(f"{program} -S {told['chains'][each['direction']]}").splitlines()[1:]
        found = [spelling.options(line.split(" ", 2)[2]) for line in lines]
        if "address group" not in each["text"]:  # Neutron 20 makes no rule for each of those
            assert len(each["iptables"]) == (2 if "far" in each["text"] and not has_ipsets else 1)
        assert each["iptables"] and all(
            spelling.options(spelt) in found for spelt in each["iptables"]
        )


def test_a_port_that_is_not_known_yet_has_no_rules():
    assert not any(rules.of_port(TAP, None, None, False).values())


def test_a_program_is_stopped_when_its_seconds_are_up(programs):
    assert root.execute(["echo", "a"], seconds=60) == "a\n"
    with pytest.raises(RuntimeError, match="TERM"):
        root.execute(["sleep", "600"], seconds=1)


@pytest.mark.each_release
def test_drops_are_counted_by_cause_and_reading_them_writes_nothing(
    host, real_taps, firewall, ours
):
    firewall.filter_with([])
    ours.setup_arp_spoofing_protection(TAP, port(TAP))
    host.set(host.add("brqnet", "bridge").name, up=True)
    host.boot(TAP, "brqnet")
    chains = rules.of_port(TAP, firewall, port(TAP), True)["chains"]
    with guest(host, TAP) as end:
        wrong_mac = arp_request("fa:16:3e:00:00:66", "10.0.0.1")
        Wire(end, end).passed(wrong_mac, *[arp_request(MAC, "10.0.0.66")] * 2)
    run(f"iptables-save -c | sed '/-i{TAP[3:13]} /s/^.0:0/[3:9/' | iptables-restore -c")
    with contextlib.closing(netfilter.Notices(netfilter.listen().detach())) as notices:
        counts = counters.dropped(chains, root.execute)
        assert notices.read() == ({}, False)

    zeros = dict.fromkeys(counters.CAUSES, 0)
    assert counts == {**zeros, "mac": 1, "arp": 2, "ingress": 3, "invalid": 3}
    run("iptables -F; iptables -X; ip6tables -F; ip6tables -X")
    assert counters.dropped(chains, root.execute) == {"mac": 1, "arp": 2}
