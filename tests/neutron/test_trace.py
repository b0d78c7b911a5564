"""`trace` on the real kernel and Neutron's own filters. What the receiver gets is the judge."""

import contextlib
import ipaddress
import itertools
import json
import os
import random
import signal
import subprocess
import sys

import pytest

from scanner.cli.trace import command, probe, tracer
from scanner.core.errors import ScannerError
from scanner.netlink import netfilter, traces
from tests import packets
from tests.helpers import until
from tests.neutron.bridge import BRIDGE, TRACE, Bridge
from tests.neutron.stack import KINDS
from tests.neutron.test_anti_spoofing import programs
from tests.neutron.test_host import firewall, ports, rule, run

__all__ = ["firewall", "programs"]
__test__ = "linuxbridge" in KINDS

ALL_OUT = [rule(family, "egress") for family in ("IPv4", "IPv6")]
SSH = rule(**ports("tcp", 22, 22))
SEEDS = range(60 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 4)


@pytest.fixture
def bare(host, real_taps, firewall):
    with Bridge(host, firewall) as bridge:
        yield bridge


@pytest.fixture
def net(bare):
    bare.filter(bare.vm, {"4f75e03c-web": [SSH, *ALL_OUT]})
    return bare


@pytest.fixture
def watch(net, monkeypatch):
    """Runs a whole trace, in which `traffic` takes the place of its time."""

    def watch(*traffic, port=None):
        def ticks(timer):
            for act in traffic:
                act()
                yield

        monkeypatch.setattr(command._Timer, "__iter__", ticks)
        said = []
        report = command.watch(port or net.port(), 60, net.port, said.append)
        return {**report, "said": said}

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("scanner.cli.trace.flows._ANSWER_TIME", 0)
    return watch


def sending(station, *frames):
    return lambda: station.send(*frames)


def whys(report):
    return {row["flow"]: f"{row['verdict']}: {row['why']}" for row in report["flows"]}


def fate_of(trace, sender, frame):
    sender.send(frame)
    ((_, fate),) = trace.read(is_last=True)
    return fate


def tables():
    return [line for line in run("nft list tables").splitlines() if probe.PREFIX in line]


# Each is a command for a destination port, the cause, its table, and whether the groups come first.
FOREIGN = "-p $protocol --dport $port -j"
NATIVE = "nft add table {0} $name; nft add chain {0} $name c '{{ type filter hook {1}; }}'; "
DAMAGE = [
    (f"$iptables -t raw -I PREROUTING {FOREIGN} DROP", "foreign", "raw", False),
    (f"$iptables -I FORWARD {FOREIGN} DROP", "foreign", "filter", False),
    (f"$iptables -t mangle -A POSTROUTING {FOREIGN} DROP", "foreign", "mangle", True),
    (f"$iptables -I $chain {FOREIGN} DROP", "foreign", "filter", False),
    (f"$iptables -I FORWARD {FOREIGN} ACCEPT", "hole", "filter", False),
    (f"$iptables -I $chain {FOREIGN} RETURN", "hole", "filter", False),
    (f"$iptables -t nat -I PREROUTING {FOREIGN} DNAT --to $elsewhere", "nat", "nat", False),
    (
        "ebtables -A FORWARD -p $family --$ip-proto $protocol --$ip-dport $port -j DROP",
        *("foreign", "filter", False),
    ),
    (
        NATIVE.format("inet", "forward priority 10")
        + "nft add rule inet $name c $protocol dport $port drop",
        *("foreign", "$name", True),
    ),
    (
        NATIVE.format("bridge", "prerouting priority 0; policy drop")
        + "nft add rule bridge $name c 'meta protocol arp accept'; "
        + "nft add rule bridge $name c 'meta l4proto != { tcp, udp } accept'; "
        + "nft add rule bridge $name c th dport != $port accept",
        *("foreign", "$name", False),
    ),
]
PEERS = {4: ["10.1.0.5", "10.2.0.5", "10.3.0.5"], 6: ["fd01::5", "fd02::5", "fd03::5"]}
MEMBERS = [PEERS[4][2], PEERS[6][2]]
PREFIX_FIELDS = {"ingress": "source_ip_prefix", "egress": "dest_ip_prefix"}


def any_rule(choose):
    version, direction = choose([4, 6]), choose(["ingress", "egress"])
    low = choose(range(100, 110))
    what = choose([{}, {"protocol": "icmp"}, *(ports(p, low, low + 3) for p in ("tcp", "udp") * 2)])
    prefix = str(ipaddress.ip_network(f"{choose(PEERS[version])}/16", strict=False))
    who = choose([{}, {PREFIX_FIELDS[direction]: prefix}, {"remote_group_id": "far"}])
    return rule(f"IPv{version}", direction, **what, **who)


def admits(rule, direction, version, protocol, peer, port):
    prefix = ipaddress.ip_network(rule.get(PREFIX_FIELDS[rule["direction"]], peer))
    return (
        (rule["direction"], rule["ethertype"]) == (direction, f"IPv{version}")
        and rule.get("protocol", protocol).removeprefix("ipv6-") == protocol
        and rule.get("port_range_min", port) <= port <= rule.get("port_range_max", port)
        and ipaddress.ip_address(peer) in prefix
        and ("remote_group_id" not in rule or peer in MEMBERS)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_each_verdict_is_what_the_receiver_saw_and_each_cause_the_planted_one(bare, seed):
    chance, vm, far, numbers = random.Random(seed), bare.vm, bare.far, itertools.count(40000)
    choose = chance.choice
    bare.firewall.enable_ipset = bool(seed % 2)
    groups = {name: [any_rule(choose) for _ in range(8)] for name in ("one", "two")}
    bare.filter(vm, groups, MEMBERS)

    def any_flow(port):
        return choose(["ingress", "egress"]), choose([4, 6]), choose(["tcp", "udp"]), port

    planted = {}
    for port, (script, cause, table, comes_later) in enumerate(chance.sample(DAMAGE, 10), 100):
        direction, version, protocol, _ = flow = any_flow(port + 100 * ("policy" in script))
        if comes_later:  # so that it is met at least once
            groups["one"].append(rule(f"IPv{version}", direction, **ports(protocol, port, port)))
            bare.filter(vm, groups, MEMBERS)
        words = {
            "port": flow[3],
            "protocol": protocol,
            "name": f"fw{port}",
            "family": f"IPv{version}",
        }
        words |= {"chain": bare.port().chains[direction], "ip": "ip" if version == 4 else "ip6"}
        words |= {"iptables": f"{words['ip']}tables", "elsewhere": PEERS[version][0] + "5"}
        script = "".join(f"{name}={value}; " for name, value in words.items()) + script
        planted[flow] = script, cause, table.replace("$name", words["name"])
    told = iter(bare.port().rules)
    rules = [(each, next(told)["text"], name) for name in groups for each in groups[name]]
    run("\n".join(script for script, *_ in planted.values()))

    causes = set()
    with tracer.Tracer(bare.port(), 60, bare.port) as trace:
        for flow in [*planted, *(any_flow(choose(range(100, 114))) for _ in range(70))]:
            direction, version, protocol, port = flow
            is_planted = flow in planted
            if not is_planted and any(other[2:] == flow[2:] for other in planted):
                protocol = "icmp"  # most damage is for both ways, and some for both versions
            mac, own, peer, lie = vm.mac, vm.addresses[version], choose(PEERS[version]), None
            if direction == "egress" and not is_planted:
                lie = choose(["mac", "address", "arp", *[None] * 6])
                mac = "fa:16:3e:00:00:66" if lie == "mac" else mac
                own += "6" if lie == "address" else ""
            ends, sender, receiver = ((mac, far.mac), (own, peer)), vm, far
            if direction == "ingress":
                ends, sender, receiver = [pair[::-1] for pair in ends], far, vm
            if lie == "arp":
                frame = packets.arp(mac, "10.0.0.66", choose(PEERS[4]))
            elif protocol == "icmp":
                frame = packets.ping(*ends, next(numbers))
            else:
                frame = getattr(packets, protocol)(*ends, (next(numbers), port))

            fate = fate_of(trace, sender, frame)

            assert (fate.verdict == "passed") == (frame in receiver.heard()), (flow, fate)
            admitting = [
                f'"{text}" of the group {group}'
                for each, text, group in rules
                if admits(each, direction, version, protocol, peer, port)
            ]
            if is_planted:
                script, cause, table = planted[flow]
                assert (fate.cause, fate.place.table) == (cause, table), (script, fate)
                assert "policy" in fate.why if "policy" in script else str(port) in fate.why
            elif not lie and (direction, version, protocol) == ("egress", 6, "icmp"):
                assert fate.cause == "basic"
            elif lie or not admitting:
                assert fate.cause == (lie or direction), (flow, fate)
            else:
                assert fate.cause == "rule" and fate.why.endswith(admitting[0]), (flow, fate)
            causes.add(fate.cause)
    assert causes >= {"rule", "foreign", "hole", "nat"} and causes & {"ingress", "egress"}


def test_a_connection_is_one_flow_each_way_and_a_drop_comes_first_with_its_remedy(net, watch):
    inward, outward = net.far.to(net.vm), net.vm.to(net.far)
    report = watch(
        sending(net.far, packets.tcp(*inward, (50000, 22))),
        sending(net.vm, packets.tcp(*outward, (22, 50000), packets.SYN | packets.ACK)),
        sending(net.far, packets.tcp(*inward, (50000, 22), packets.ACK)),
        sending(net.far, *(packets.udp(*inward, (n, 53), b"secret") for n in (50001, 50002))),
        sending(net.far, packets.tcp(*inward, (50003, 80), packets.SYN | packets.ACK)),
    )

    assert list(whys(report).items()) == [
        ("udp 10.0.0.9 > 10.0.0.1:53", "dropped: no ingress rule of the group 4f75e03c admits it"),
        (
            "tcp 10.0.0.9 > 10.0.0.1:80",
            "dropped: it belongs to no connection that this host knows, and opens none",
        ),
        (
            "tcp 10.0.0.9 > 10.0.0.1:22",
            'passed: to the guest; admitted by "ingress IPv4 tcp 22 from anywhere" of the group '
            "4f75e03c",
        ),
        (
            "tcp 10.0.0.1:22 > 10.0.0.9",
            "passed: to uplink; it belongs to a connection that was admitted",
        ),
    ]
    assert [row["packets"] for row in report["flows"]] == [2, 1, 2, 1]
    assert len(report["said"]) == 1 + len(report["flows"]) and not report["sampled"]
    assert report["advice"][0].endswith(
        "--ingress --protocol udp --dst-port 53 --remote-ip 10.0.0.9/32 4f75e03c-web"
    )
    assert "secret" not in json.dumps(report)


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_request_without_an_answer_is_named(net, watch, is_answered):
    net.filter(net.vm, {"g": [rule(**ports("udp", 68, 68))]})
    net.filter(net.neighbour, {"none": []})  # which drops its copy of the DHCP request
    vm, far = net.vm, net.far
    requests = [
        packets.dhcp_request(vm.mac),
        packets.arp(vm.mac, vm.address, far.address),
        packets.neighbour_request(vm.mac, vm.addresses[6], far.addresses[6]),
        packets.arp(vm.mac, vm.address, vm.address),  # these two expect none
        packets.neighbour_request(vm.mac, "::", vm.addresses[6]),
    ]
    answers = [
        packets.udp(*far.to(vm), (67, 68)),
        packets.arp(far.mac, far.address, vm.address, answer_to=vm.mac),
        packets.neighbour_answer(*far.to(vm, 6)),
    ]
    others = [
        packets.arp(far.mac, "10.0.0.8", vm.address, answer_to=vm.mac),
        packets.neighbour_answer((far.mac, vm.mac), ("2001:db8::8", vm.addresses[6])),
    ]
    report = watch(sending(vm, *requests), sending(far, *(answers if is_answered else others)))

    asked = [row for row in report["flows"] if row["way"] == "out"]
    assert [row["answered"] for row in asked] == [is_answered] * 3 + [None] * 2
    assert all(row["verdict"] == "passed" and "to uplink" in row["why"] for row in asked)
    assert str(report["flows"]).count("no answer came") == (0 if is_answered else 3)
    assert ("DHCP agent" in str(report["advice"])) != is_answered


def test_a_guest_that_does_not_answer_and_searches_for_others(net, watch):
    vm, far = net.vm, net.far
    searches = [packets.arp(far.mac, far.address, each.address) for each in (vm, net.neighbour)]
    for each in (vm, net.neighbour):
        searches.append(packets.neighbour_request(far.mac, far.addresses[6], each.addresses[6]))
    report = watch(sending(far, *searches, packets.dhcp_request(far.mac)))

    assert whys(report) == {
        "arp request from 10.0.0.9 for 10.0.0.1": "passed: to the guest; no answer came",
        "neighbour request 2001:db8::9 > ff02::1:ff00:1": "passed: to the guest; Neutron admits "
        "this for every port; no answer came",
    }
    assert "console" in report["advice"][0]


def test_an_answer_that_is_dropped(net, watch):
    report = watch(
        sending(net.vm, packets.dhcp_request(net.vm.mac)),
        lambda: run("iptables -I FORWARD -p udp --dport 68 -j DROP"),
        sending(net.far, packets.udp(*net.far.to(net.vm), (67, 68))),
    )

    assert whys(report)["dhcp request 0.0.0.0 > 255.255.255.255"].endswith("answer was dropped")


def test_a_silent_port_and_what_the_agent_knows_of_it(net, watch):
    chatter = packets.udp((net.far.mac, packets.BROADCAST), ("10.0.0.9", "10.0.0.255"), (137, 137))
    silent = watch(port=net.port()._replace(trouble="its bridge is down"))
    mute = watch(sending(net.far, packets.tcp(*net.far.to(net.vm), (50000, 22), packets.ACK)))

    assert not silent["flows"] and silent["advice"][0].startswith("No packet came")
    assert silent["notes"][-1].endswith("its bridge is down")
    assert watch(sending(net.far, chatter))["advice"] == silent["advice"]
    assert "it sends none" in mute["advice"][0]


@pytest.mark.parametrize("is_answered", [True, False])
@pytest.mark.parametrize(("way", "words"), [("in", "its service"), ("out", "the router")])
def test_a_connection_that_gets_no_answer_is_named(net, watch, way, words, is_answered):
    client, server = (net.far, net.vm) if way == "in" else (net.vm, net.far)
    answer = packets.tcp(*server.to(client), (22, 50000), packets.SYN | packets.ACK)
    report = watch(
        sending(client, packets.tcp(*client.to(server), (50000, 22))),
        sending(server, answer if is_answered else packets.ping(*server.to(client))),
    )

    (asked,) = (row for row in report["flows"] if row["destination_port"] == 22)
    assert asked["answered"] == is_answered
    assert (words in str(report["advice"])) != is_answered
    assert ("1 unanswered" in report["notes"][0]) != is_answered


@pytest.mark.parametrize(("source", "named"), [("10.0.0.66", "10.0.0.66"), ("0.0.0.0", "ADDRESS")])
def test_the_advice_has_the_guests_wrong_address(net, watch, source, named):
    report = watch(sending(net.vm, packets.ping((net.vm.mac, net.far.mac), (source, "10.0.0.9"))))

    assert f"ip-address={named} " in report["advice"][0]


def test_a_broadcast_on_a_large_bridge_is_one_packet_and_its_copies_are_bounded(net, watch):
    for number in range(10, 110):
        net.add(f"tap{number}", number)
    searches = [packets.arp(net.vm.mac, net.vm.address, f"10.0.1.{n}") for n in range(200)]
    report = watch(sending(net.vm, *searches, packets.dhcp_request(net.vm.mac)))

    assert {row["packets"] for row in report["flows"]} == {1} and len(report["flows"]) < 50
    assert all(why.startswith("passed: to uplink") for why in whys(report).values())
    assert whys(report)["dhcp request 0.0.0.0 > 255.255.255.255"].endswith("among the samples")


def test_another_guests_rules_and_a_guest_that_plays_server(net, watch):
    vm, neighbour = net.vm, net.neighbour
    net.filter(neighbour, {"none": []})
    report = watch(
        sending(vm, packets.ping(*vm.to(neighbour)), packets.udp(*vm.to(net.far), (67, 68))),
        sending(vm, packets.ping((vm.mac, net.far.mac), ("fe80::5", "fe80::9"))),
        sending(neighbour, packets.tcp(*neighbour.to(vm), (50000, 22))),
        sending(neighbour, packets.arp(neighbour.mac, "10.0.0.66", vm.address)),
    )

    assert [why.removeprefix("dropped: ") for why in whys(report).values()] == [
        "at the port abcdef01-2 on this host: none of its ingress rules admits it",
        "anti-spoofing: a guest may not be a DHCP server or an IPv6 router",
        "anti-spoofing: a link-local address must be made from the port's MAC",
        "at the port abcdef01-2 on this host: none of its egress rules admits it",
        "at the port abcdef01-23 on this host: its anti-spoofing refuses it",
    ]


@pytest.mark.parametrize(
    ("harm", "cause", "words"),
    [
        ("bridge link set dev $tap state 0", "kernel", "the bridge sent it nowhere"),
        ("bridge fdb replace $mac dev $other master static", "astray", "to tapabcdef01-23, not"),
        ("ip link set $tap mtu 1300", "mtu", "whose MTU is 1300"),
        ("iptables-legacy -A FORWARD -j DROP", "kernel", "no nft rule dropped it on its way to"),
        ("iptables -I FORWARD -j REJECT", "foreign", "-j REJECT"),
        ("iptables -F; iptables -P FORWARD DROP", "foreign", "the policy of the chain FORWARD"),
        ("ebtables -N x -P DROP; ebtables -A FORWARD -j x", "foreign", "bridge filter: -j DROP"),
        ("iptables -I neutron-filter-top -j $fallback", "foreign", "neutron-filter-top"),
    ],
)
def test_other_ends_of_a_packet(net, harm, cause, words):
    net.filter(net.vm, {"all": [rule()]})
    port = net.port()
    names = f"tap={port.tap}; mac={net.vm.mac}; other={net.neighbour.name}"
    run(f"{names}; fallback={port.chain_prefix}sg-fallback; {harm}")
    frame = packets.ping(*net.far.to(net.vm), data=bytes(1400), fragment=0x4000)
    with tracer.Tracer(port, 60, net.port) as trace:
        fate = fate_of(trace, net.far, frame)

    assert frame not in net.vm.heard()
    assert (fate.verdict, fate.cause) == ("dropped", cause) and words in fate.why


def test_nat_to_the_host_to_a_route_and_of_the_source(net, watch):
    vm, far, lan = net.vm, net.far, net.add("lan", 7)
    run(f"""
        ip link set lan nomaster; ip address add 172.17.0.1/24 dev lan
        ip neigh add 172.17.0.2 lladdr {lan.mac} dev lan; ip address add 10.0.0.254/24 dev {BRIDGE}
        echo 1 >/proc/sys/net/ipv4/ip_forward
        iptables -t nat -I PREROUTING -p udp --dport 80 -j DNAT --to 172.17.0.2:8080
        iptables -t nat -I PREROUTING -p udp --dport 81 -j REDIRECT --to-ports 82
        iptables -t nat -I PREROUTING -p udp --dport 83 -j DNAT --to 172.17.0.2
        iptables -t nat -A POSTROUTING -p udp --dport 84 -j SNAT --to 10.0.0.77
    """)
    report = watch(
        sending(far, *[packets.udp(*far.to(vm), (50000, port)) for port in (80, 80, 81)]),
        sending(vm, *[packets.udp(*vm.to(far), (50000, port)) for port in (83, 84)]),
    )

    by = "by another program's rule, in the chain P"
    found = {row["destination_port"]: row for row in report["flows"] if row["protocol"] == "udp"}
    assert found[80]["why"].startswith(f"NAT has sent it to 172.17.0.2:8080, {by}")
    assert found[81]["why"].startswith(f"NAT has sent it to 10.0.0.254:82, {by}")
    assert "172.17.0.2; then it passed through this host's routes to lan" in found[83]["why"]
    assert found[84]["why"].startswith(f"NAT has given it the source 10.0.0.77, {by}")
    assert [row["verdict"] for row in found.values()] == ["dropped"] * 2 + ["passed"] * 2
    assert found[80]["packets"] == 2 and len(lan.heard()) == 3


def test_the_host_as_a_peer_and_a_packet_in_fragments(net, watch):
    vm, far = net.vm, net.far
    run(
        f"ip link set {BRIDGE} address 02:00:00:00:00:01; ip address add 10.0.0.254/24 dev {BRIDGE}"
    )
    run(f"ip neigh add {vm.address} lladdr {vm.mac} dev {BRIDGE}")
    whole = packets.udp(*vm.to(far), (50000, 53), bytes(40))[34:]
    report = watch(
        sending(vm, packets.ping((vm.mac, "02:00:00:00:00:01"), (vm.address, "10.0.0.254"))),
        sending(vm, packets.ip(*vm.to(far), 17, whole[:24], fragment=0x2000)),
        sending(vm, packets.ip(*vm.to(far), 17, whole[24:], fragment=3)),
    )

    admitted = 'admitted by "egress IPv4 any protocol to anywhere" of the group 4f75e03c'
    assert whys(report) == {
        "ping 10.0.0.1 > 10.0.0.254": "passed: to this host; security groups do not apply to that",
        "ping answer 10.0.0.254 > 10.0.0.1": "passed: to the guest; no rule applies to what this "
        "host sends",
        "udp 10.0.0.1 > 10.0.0.9:53": f"passed: to uplink; {admitted}",
    }
    assert not report["sampled"]


def test_a_rule_that_is_added_and_a_tap_that_is_made_again_during_a_trace(net):
    with tracer.Tracer(net.port(), 60, net.port) as trace:
        frame = packets.tcp(*net.far.to(net.vm), (50000, 80))
        assert fate_of(trace, net.far, frame).cause == "ingress"
        net.filter(net.vm, {"new": [rule(**ports("tcp", 80, 80))]})
        net.host.delete(net.vm.name)
        net.add(net.vm.name, 1)

        assert fate_of(trace, net.far, frame).why.startswith('to the guest; admitted by "ingress')


def test_the_same_mac_on_another_bridge_is_not_the_ports(net, watch):
    elsewhere = net.add("elsewhere", 5)
    run("ip link add other up type bridge; ip link set elsewhere master other")

    assert not whys(watch(sending(elsewhere, packets.ping(*elsewhere.to(net.vm)))))


@pytest.mark.parametrize("flood", ["one flow", "source ports", "a scan", "broadcasts"])
def test_a_flood_is_sampled_and_hides_no_rare_flow(net, watch, flood):
    inward, stranger = net.far.to(net.vm), ((net.far.mac, net.vm.mac), ("10.5.0.1", "10.0.0.1"))
    make = {
        "one flow": lambda n: packets.udp(*inward, (50000, 53)),
        "source ports": lambda n: packets.udp(*inward, (50000 + n, 53)),
        "a scan": lambda n: packets.udp(*stranger, (50000, 1000 + n)),
        "broadcasts": lambda n: packets.udp((net.far.mac, packets.BROADCAST), inward[1], (5, 53)),
    }[flood]
    frames = [make(number) for number in range(3000)]
    report = watch(sending(net.far, *frames, packets.udp(*inward, (50000, 123)), *frames))

    counts = {row["destination_port"]: row["packets"] for row in report["flows"]}
    assert counts[123] == 1 and sum(counts.values()) < 300 and report["packets"] > 6000
    assert report["sampled"] and ("Some flows are missing" in report["notes"][1]) == (
        flood == "a scan"
    )


def test_the_flows_that_are_kept_are_bounded_and_passing_ones_leave_room(net, watch, monkeypatch):
    monkeypatch.setattr("scanner.cli.trace.flows.MOST_FLOWS", 3)
    frames = [packets.udp(*net.vm.to(net.far), (50000, port)) for port in range(1, 9)]
    report = watch(sending(net.vm, *frames), sending(net.far, packets.ping(*net.far.to(net.vm))))

    assert [row["verdict"] for row in report["flows"]] == ["dropped"] + ["passed"] * 3
    assert "4 out of 9 packets. Some flows are missing" in report["notes"][1]


@pytest.mark.parametrize("buffer", [300_000, 304_000, 308_000])
def test_lost_events_make_no_false_drop_and_those_before_them_count(
    net, watch, monkeypatch, buffer
):
    monkeypatch.setattr(traces, "_BUFFER", buffer)
    frames = [packets.udp(*net.vm.to(net.far), (50000, port)) for port in range(1, 40)]
    later = packets.ping(*net.vm.to(net.far))
    report = watch(sending(net.vm, *frames * 3), sending(net.vm, later))

    assert "dropped" not in str(whys(report)) and "Some flows are missing" in report["notes"][1]
    assert {"udp 10.0.0.1 > 10.0.0.9:1", "ping 10.0.0.1 > 10.0.0.9"} <= whys(report).keys()


def test_two_traces_at_once_each_see_their_own(net):
    vm, neighbour = net.vm, net.neighbour
    net.filter(neighbour, {"none": []})
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(tracer.Tracer(net.port(each), 60, net.port))
            for each in (vm, vm, neighbour)
        ]
        for number in range(3):
            vm.send(packets.ping(*vm.to(net.far), number), packets.ping(*vm.to(neighbour), number))
            net.far.send(packets.ping(*net.far.to(neighbour), number))
        found = [
            [fate.cause for journey, fate in each.read(True) if journey.packet.kind == "ping"]
            for each in running
        ]

    assert found == [["rule", "peer"] * 3] * 2 + [["ingress"] * 6]


def test_it_sends_nothing_and_changes_no_other_table(net, watch):
    run(f"ip link set {BRIDGE} type bridge mcast_snooping 0")
    before, frame = run("nft -s list ruleset"), packets.arp(net.vm.mac, "10.0.0.66", "10.0.0.9")
    net.far.heard(), net.vm.heard()
    with contextlib.closing(netfilter.Notices(netfilter.listen().detach())) as notices:
        report = watch(sending(net.vm, frame), sending(net.far, packets.ping(*net.far.to(net.vm))))
        changes, _ = notices.read()

    assert len(whys(report)) == 2 and run("nft -s list ruleset") == before
    (changed,) = {notice.table for notice in changes if notice.table}
    assert changed.startswith(probe.PREFIX)
    assert not [frame for frame in net.far.heard() + net.vm.heard() if frame[23] != 2]  # IGMP


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_flow_is_shown_at_once_and_nothing_is_left_after_any_end(net, end):
    words = [sys.executable, "-c", TRACE, json.dumps(net.port())]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Tracing") and len(tables()) == 2
            net.far.send(packets.ping(*net.far.to(net.vm)))
            assert any(
                "dropped  ping 10.0.0.9 > 10.0.0.1: no ingress" in line for line in process.stdout
            )
        finally:
            process.send_signal(end)
        rest = process.stdout.read()

    assert not tables()
    assert ("VERDICT" in rest and process.returncode == 0) == (end != signal.SIGKILL)


@pytest.fixture
def no_owner(monkeypatch):
    write = probe.tables
    monkeypatch.setattr(
        probe, "tables", lambda *args, **how: write(*args, **how).replace("owner", "unknown")
    )


def test_where_a_table_cannot_have_an_owner_what_is_left_expires(net, no_owner, monkeypatch):
    monkeypatch.setattr(tracer, "_SPARE_LEASE", 0)
    with tracer.Tracer(net.port(), 60, net.port) as running:
        killed = tracer.Tracer(net.port(), 1, net.port)
        with killed:  # until its end it is as if it had been killed
            until(
                lambda: "elements" not in run(f"nft list set bridge {killed.name} lease"), 30, 0.2
            )
            seen = killed.counts()
            assert fate_of(running, net.far, packets.ping(*net.far.to(net.vm))).cause == "ingress"
            assert killed.counts() == seen and len(tables()) == 4

            tracer.Tracer(net.port(), 60, net.port).close()
            assert all(running.name in table for table in tables()) and len(tables()) == 2
    assert not tables()


def test_names_and_comments_from_the_kernel_stay_text(net, watch):
    name, match = "x; flush ruleset\x1b[2J", {"op": "==", "right": 2}
    match["left"] = {"payload": {"protocol": "udp", "field": "dport"}}
    where = {"family": "inet", "table": "fw"}
    made = [
        {"table": {"family": "inet", "name": "fw"}},
        {"chain": {**where, "name": name, "type": "filter", "hook": "forward", "prio": -9}},
        {"rule": {**where, "chain": name, "expr": [{"match": match}, {"drop": None}]}},
    ]
    subprocess.run(["nft", "-jf-"], input=json.dumps({"nftables": made}), text=True, check=True)
    words = ["-I", "FORWARD", "-p", "udp", "--dport", "1", "-j", "DROP", "-m", "comment"]
    subprocess.run(["iptables", *words, "--comment", "a\x1b]0;b\n-j DNAT $(c)"], check=True)
    frames = [packets.udp(*net.far.to(net.vm), (50000, port)) for port in (1, 2)]
    report = watch(sending(net.far, *frames))

    shown = "\n".join([*report["said"], *command.for_people(report)])
    assert r"a\x1b]0;b\n-j DNAT $(c)" in shown and r"x; flush ruleset\x1b[2J" in shown
    assert "\x1b" not in shown and "neutron-filter-top" in run("iptables -S")
    with pytest.raises(ScannerError, match="cannot trace a link"):
        probe.tables("t", net.port()._replace(tap='a";'), [], 1, True)


def test_rubbish_from_a_guest_is_shown_by_what_it_has(net, watch):
    kinds = 0x800, 0x806, 0x86DD, 0x88CC, 0x20
    frames = [packets.ethernet(net.vm.mac, net.far.mac, kind, b"\x45\1") for kind in kinds]
    report = watch(sending(net.vm, *frames))

    assert whys(report)["ethertype 0x88cc fa:16:3e:00:00:01 > fa:16:3e:00:00:09"].startswith("pass")
    assert "ethertype 0x0800 fa:16:3e:00:00:01 > fa:16:3e:00:00:09" in whys(report)


@pytest.fixture
def legacy(tmp_path, monkeypatch):
    for program, end in itertools.product(("iptables", "ip6tables"), ("", "-save", "-restore")):
        (tmp_path / f"{program}{end}").symlink_to("/usr/sbin/xtables-legacy-multi")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


def test_the_legacy_tables_give_the_counters_that_grew(legacy, net, watch):
    vm, far = net.vm, net.far
    far.send(packets.ping(*far.to(vm)))
    report = watch(
        sending(far, packets.ping(*far.to(vm), 2), packets.ping(*far.to(vm, 6))),
        sending(vm, packets.ping((vm.mac, far.mac), ("10.0.0.66", far.address))),
        sending(vm, packets.udp(*vm.to(far), (67, 68)), packets.udp(*vm.to(far, 6), (547, 546))),
    )

    counts = {row["cause"]: (row["way"], row["packets"]) for row in report["flows"]}
    assert counts == {"ingress": ("in", 2), "address": ("out", 1), "server": ("out", 2)}
    assert "all that can be seen here: iptables uses the legacy tables" in report["notes"][0]
    assert "None of them grew" in watch()["notes"][1]
    with pytest.raises(ScannerError, match="no drop counters"):
        watch(port=net.port()._replace(chains={}))


@pytest.mark.parametrize("fault", ["no library", "no table"])
def test_without_nft_it_counts_too(net, watch, monkeypatch, fault):
    if fault == "no library":
        monkeypatch.setattr("scanner.cli.trace.programs._LIBRARY", "libnone.so.1")
    else:
        monkeypatch.setattr(probe, "tables", lambda *_, **__: "list table ip none")
    report = watch(sending(net.vm, packets.arp("02:00:00:00:00:66", "10.0.0.1", "10.0.0.9")))

    assert [row["cause"] for row in report["flows"]] == ["mac"] and report["method"] == "counters"


def test_macvtap_and_a_tap_that_is_not_here(net, watch):
    net.host.add("macvtap0", "macvtap", link=net.host.add("lower", "veth").ifindex)
    report = watch(port=net.port()._replace(tap="macvtap0"))

    assert "no filters to trace" in report["notes"][0] and not report["flows"]
    with pytest.raises(ScannerError, match="no link tapgone"):
        watch(port=net.port()._replace(tap="tapgone"))


def test_without_the_privilege_it_says_so(net):
    words = ["setpriv", "--bounding-set=-net_admin", sys.executable, "-c", TRACE]
    done = subprocess.run([*words, json.dumps(net.port())], capture_output=True, text=True)

    assert "trace needs root, with CAP_NET_ADMIN" in done.stderr and not tables()


def test_a_reload_of_the_firewall_that_takes_the_traces_table_is_told(net, watch, no_owner):
    report = watch(lambda: run("nft flush ruleset"))

    assert "deleted the trace's table" in report["notes"][-1] and not report["advice"]
