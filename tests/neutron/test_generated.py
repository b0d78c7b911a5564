"""Seeded cases that nobody has thought of, with the kernel as the judge.

`HYPOTHESIS_PROFILE=long` plays more seeds.
"""

import collections
import contextlib
import ipaddress
import itertools
import os
import random
import re
from types import SimpleNamespace

import pytest
from neutron.conf.extensions.allowedaddresspairs import register_allowed_address_pair_opts
from neutron_lib import constants, exceptions
from neutron_lib.api.validators.allowedaddresspairs import _validate_allowed_address_pairs
from webob.exc import HTTPBadRequest

from scanner import DeviceScanner
from scanner.netlink.connections import Connections
from scanner.neutron.catchup import messages
from scanner.neutron.common import root
from scanner.neutron.firewall import review, saved
from scanner.neutron.firewall.names import IPTABLES
from scanner.neutron.firewall.scene import Host, scene_for
from scanner.neutron.host import wanted
from scanner.neutron.host.compare.sets import in_sets
from tests.neutron.bench import Bench, mend, run
from tests.neutron.stack import KINDS
from tests.neutron.test_anti_spoofing import ours, programs
from tests.neutron.test_host import firewall, ports, rule

__all__ = ["firewall", "ours", "programs"]
__test__ = "linuxbridge" in KINDS

MORE = 20 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 1


@pytest.fixture
def bench(host, real_taps, firewall):
    with Bench(host, firewall) as bench:
        yield bench


def details_of(port):
    return {**port.record, "fixed_ips": [{"ip_address": address} for address in port.fixed]}


def scene_of(bench):
    with DeviceScanner(prefixes=None) as devices:
        links = devices.scan_changes().links
    taps = set(bench.firewall.filtered_ports)
    return scene_for(taps, bench.firewall, Host(links, [], set(), set()))


class TestCuts:
    FAR = {4: ["10.9.0.1", "10.9.1.1"], 6: ["fd09::1", "fd09:1::1"]}  # noqa: RUF012
    SHARED = {4: ["10.7.0.9", "10.7.0.10"], 6: ["fd07::9", "fd07::10"]}  # noqa: RUF012
    RANGES = {4: ["10.7.0.0/24", "10.0.0.0/16", "0.0.0.0/0"], 6: ["fd07::/64", "::/0"]}  # noqa: RUF012

    def rules(self, chance, version):
        for direction in ("ingress", "egress") * chance.randint(0, 3):
            service = chance.choice([22, 53, 80])
            what = [{}, {"protocol": "icmp"}, ports("tcp", service, service), ports("udp", 50, 80)]
            side = "source_ip_prefix" if direction == "ingress" else "dest_ip_prefix"
            who = [{}, {}, {side: chance.choice(self.RANGES[version])}, {"remote_group_id": "far"}]
            yield rule(f"IPv{version}", direction, **chance.choice(what), **chance.choice(who))

    def build(self, bench, chance, version):
        for _ in range(chance.randint(2, 9)):
            pairs = chance.sample(self.SHARED[version] + self.RANGES[version], 1)
            has_pairs, versions = chance.random() < 0.3, chance.choice([(4, 6)] * 5 + [(4,)])
            bench.add("filtered", self.rules(chance, version), pairs * has_pairs, versions)
        for kind in chance.choice([[], ["uplink"], ["uplink"], ["uplink", "unfiltered"]]):
            bench.add(kind)
        bench.filter([self.FAR[version][0], bench.ports[0].fixed[-1], self.RANGES[version][0]])

    def paths(self, bench, chance, version, disabled):
        """Yield connections that could be made if no security group were in the way."""
        fixed = {a: p for p in bench.ports for a in p.fixed if (":" in a) == (version == 6)}
        everyone = [*fixed, *self.FAR[version], *self.SHARED[version]]

        def usable_by(port):
            own = [ipaddress.ip_network(each) for each in (*port.fixed, *port.pairs)]
            own = [network for network in own if network.version == version]
            if port.kind != "filtered" or not own:
                return everyone
            return [a for a in everyone if any(ipaddress.ip_address(a) in each for each in own)]

        for number in range(1024, 1324):
            sender, receiver = chance.sample(bench.ports, 2)
            source, destination = (chance.choice(usable_by(port)) for port in (sender, receiver))
            if fixed.get(destination) in (None, receiver, disabled) and source != destination:
                protocol, service = (
                    chance.choice(["tcp", "udp", "icmp"]),
                    chance.choice([22, 53, 80]),
                )
                yield sender, receiver, source, destination, protocol, (number, service)

    @pytest.mark.parametrize("seed", range(16 * MORE))
    def test_the_first_packet_of_each_that_is_cut_would_be_dropped(self, bench, seed):
        chance, version = random.Random(seed), (4, 4, 6)[seed % 3]
        iptables = IPTABLES[version == 6]
        self.build(bench, chance, version)
        disabled = chance.choice([None, bench.ports[0]])
        if seed % 2:
            run(f"{iptables} -t nat -I PREROUTING -p tcp --dport 80 -j DNAT --to-destination :22")
        run(f"{iptables} -I FORWARD -j ACCEPT")
        paths = {path[-1][0]: path for path in self.paths(bench, chance, version, disabled)}
        assert all(bench.passes(*path) for path in paths.values())
        run(f"{iptables} -D FORWARD -j ACCEPT")
        if disabled:
            bench.host.set(disabled.name, up=False)

        def living():
            listed = run(f"conntrack -L -f ipv{version}")
            return {int(n) for n in re.findall(r"^.*?(?:sport| id)=(\d+)", listed, re.MULTILINE)}

        before, scene = living(), scene_of(bench)
        suspects = [review.Suspect(*each) for each in root.call(review.find, scene, None, [])]
        count, in_doubt = review.cut(scene, [suspect.key for suspect in suspects])
        cut = before - living()
        run("\n".join({f"{suspect.command} || true" for suspect in in_doubt}))
        unnamed = living()
        run("conntrack -F")

        assert len(cut) == count == sum(suspect.is_certain for suspect in suspects)
        assert suspects and before >= paths.keys()
        by_tap = collections.Counter(suspect.tap for suspect in in_doubt)
        are_all_named = review._MOST_IN_DOUBT not in by_tap.values()
        for number, path in paths.items():
            sender, receiver, source, *_ = path
            if disabled not in (sender, receiver):
                has_passed = bench.passes(*path)
                assert not (has_passed and number in cut), path
                # A port without IPv6 may use any address, and is not held to account for all.
                is_plain = version == 4 and source not in receiver.fixed
                assert has_passed or number not in unnamed or not (is_plain and are_all_named), path

    def test_a_connection_is_found_by_its_key_until_it_ends(self, bench):
        server, client = bench.add("filtered"), bench.add("uplink")
        bench.filter()
        run("iptables -I FORWARD -j ACCEPT")
        path = client, server, "10.9.0.1", server.fixed[0], "tcp", (1024, 22)
        bench.passes(*path)
        with contextlib.closing(Connections()) as table:
            (old,) = table.in_zones()
            assert list(table.with_keys([old.key])) == [old]
            table.delete(old.key)
            assert not list(table.with_keys([old.key]))


class TestOtherProgramsRules:
    SOURCES = "10.1.0.1", "10.1.1.1", "10.2.0.1", "10.2.1.2"
    ADDRESSES = "10.1.0.1", "10.1.0.0/16", "10.0.0.0/255.0.255.0", "0.0.0.1/0.0.0.255"

    def condition(self, chance, program, names):
        address, tap = chance.choice(self.ADDRESSES), chance.choice([*names, "tap+", "veth0"])
        if program == "ebtables":
            by_link = [f"-i {tap}", f"-i ! {tap}"]
            return chance.choice([*by_link, f"-p ARP --arp-ip-src {address}", "-p ARP", "-p IPv4"])
        bridge, way = chance.choice(["brq+", "docker0"]), chance.choice(["in", "out"])
        negation = chance.choice(["", "", "! "])
        by_link = [f"{negation}-i {bridge}", f"-m physdev {negation}--physdev-{way} {tap}"]
        return chance.choice([*by_link, *[f"{negation}-s {address}"] * 2, "-p tcp", "-p udp"])

    def commands(self, chance, program, names, is_lost):
        """Yield those that make some chains, and put some rules among the jumps."""
        chains, top = [], "PREROUTING" if program == "ebtables" else "FORWARD"

        def some_rule(is_conditional):
            verdicts = ["-j ACCEPT"] * 3 + ["-j DROP", *(f"-j {chain}" for chain in chains)]
            if program != "ebtables":
                verdicts += ["-j RETURN", "-j LOG", *(f"-g {chain}" for chain in chains)]
            has_condition = is_conditional or chance.random() < 0.8
            condition = self.condition(chance, program, names) if has_condition else ""
            return f"{condition} {chance.choice(verdicts)}"

        for chain in "abc"[: chance.randint(0, 3)]:
            policy = chance.choice(["ACCEPT", "DROP", "RETURN"]) if program == "ebtables" else "-"
            yield f":{chain} {policy}"
            yield from (f"-A {chain} {some_rule(False)}" for _ in range(chance.randint(0, 3)))
            chains.append(chain)
        # Lost jumps go above a firewall's catch-all DROP, and come before its policy.
        for _ in range(chance.randint(1, 4)):
            yield f"-I {top} {chance.choice([1, 1, 2])} {some_rule(is_lost)}"

    @pytest.mark.parametrize("program", ["iptables", "ebtables"])
    def test_a_repair_undoes_no_block_and_a_hole_that_stays_is_named(self, bench, ours, program):
        allowed = [rule(direction=way, protocol="tcp") for way in ("ingress", "egress")]
        allowed += [{**each, "protocol": "udp"} for each in allowed]
        one, other = (bench.add("filtered", allowed, ["10.0.0.0/8"]) for _ in range(2))
        far, unfiltered = bench.add("uplink"), bench.add("unfiltered")
        bench.filter()
        for port in one, other:
            ours.setup_arp_spoofing_protection(port.name, details_of(port))
        ways = (far, one), (one, far), (one, other), (other, one), (far, unfiltered)
        protocols = ["arp", "udp"] if program == "ebtables" else ["tcp", "udp"]
        probes = list(itertools.product(ways, self.SOURCES, protocols))
        forbidden = (one, far, "192.0.2.1", "10.3.0.1", "arp")
        if program == "iptables":
            forbidden = (far, one, "10.1.0.1", "10.3.0.1", "icmp")

        def dropped():
            passes = (bench.passes(*way, s, "10.3.0.1", p, (9, 9)) for way, s, p in probes)
            return {number for number, has_passed in enumerate(passes) if not has_passed}

        name, commit = ("nat", "") if program == "ebtables" else ("filter", "COMMIT\n")
        sound, outcomes = run(f"{program}-save -t {name}"), set()
        assert not dropped() and not bench.passes(*forbidden)
        for seed in range(80 * MORE):
            chance = random.Random(seed)
            is_lost = program == "iptables" and seed % 4 == 0
            commands = list(self.commands(chance, program, [one.name, far.name], is_lost))
            if is_lost:
                commands.append(f"-D FORWARD -j {bench.firewall.iptables.wrap_name}-FORWARD")
            elif program == "iptables":
                commands.append(f"-P FORWARD {chance.choice(['ACCEPT', 'DROP'])}")
            run(f"{program}-restore", sound)
            run(f"{program}-restore --noflush", "\n".join([f"*{name}", *commands, commit]))
            before, found = dropped(), bench.differences(program, ours)
            mend(found, ours)
            left = bench.differences(program, ours)

            assert dropped() >= before, (seed, commands)
            assert not any(each.remedy for each in left), (seed, commands)
            is_named = any(each.is_hole and one.name in each.taps for each in left)
            assert is_named or not bench.passes(*forbidden), (seed, commands)
            outcomes.add((any(each.remedy for each in found), is_named, bool(before)))
        assert outcomes >= {(True, False, True), (False, True, True), (False, False, True)}


class TestTenantsInput:
    def address(self, chance):
        if chance.random() < 0.5:
            start = chance.choice(["10.0.0.1", "10.7.0.5", "0.0.0.0", "255.255.255.255", "10.7"])
            masks = ["/255.255.0.0", "/0.0.0.255", "/0.0.0.0", "/08"]
            return start + chance.choice(["", "/0", "/1", "/24", "/31", "/32", *masks])
        start = chance.choice(["fd00::1", "2001:DB8:0:0::05", "::", "::ffff:1.2.3.4", "::1.2.3.4"])
        return start + chance.choice(["", "/0", "/64", "/128", "/ffff:ffff::", "/::ff"])

    def mac(self, chance, own):
        mac = chance.choice([own, own, "02:00:00:0a:00:01", "fa:16:3e:00:0b:0c"])
        digits = mac.replace(":", "")
        dotted = ".".join(digits[at : at + 4] for at in (0, 4, 8))
        short = re.sub(r"\b0", "", mac)
        return chance.choice([mac, mac.upper(), mac.replace(":", "-"), digits, dotted, short])

    def pairs(self, chance, own_mac):
        for _ in range(chance.randint(0, 6)):
            pair = {"ip_address": self.address(chance), "mac_address": self.mac(chance, own_mac)}
            with contextlib.suppress(HTTPBadRequest):
                _validate_allowed_address_pairs([pair])
                yield pair

    def rules(self, chance):
        """Yield them as the server sends them."""
        from neutron.db.securitygroups_db import SecurityGroupDbMixin
        from neutron.extensions import securitygroup as api

        checks = object.__new__(SecurityGroupDbMixin)
        for _ in range(30):
            address, direction = self.address(chance), chance.choice(["ingress", "egress"])
            names = [None, "0", "TCP", "udp", "icmp", *constants.IP_PROTOCOL_MAP]
            protocol = chance.choice([chance.choice(names[:5]), chance.choice(names), "6", "58"])
            protocol = chance.choice([protocol, protocol, str(chance.randrange(256))])
            ends = [chance.choice([None, None, 0, 1, 8, 255, 65535]) for _ in range(2)]
            with contextlib.suppress(exceptions.NeutronException):
                family = "IPv6" if ":" in address else "IPv4"
                fields = rule(family, direction, **ports(api.convert_protocol(protocol), *ends))
                checks._validate_port_range(fields)
                checks._validate_ethertype_and_protocol(fields)
                side = "source_ip_prefix" if direction == "ingress" else "dest_ip_prefix"
                who = [{side: api.convert_ip_prefix_to_cidr(address)}, {"remote_group_id": "far"}]
                fields.update(chance.choice([{}, *who]))
                yield {key: value for key, value in fields.items() if value is not None}

    @pytest.mark.each_release
    @pytest.mark.parametrize("seed", range(3 * MORE))
    def test_none_causes_a_repair_or_an_error(self, bench, ours, seed):
        register_allowed_address_pair_opts()
        chance, members = random.Random(seed), []
        for _ in range(12):
            port = bench.add("filtered", self.rules(chance), (), chance.choice([(4, 6), (6,), ()]))
            pairs = port.record["allowed_address_pairs"] = list(self.pairs(chance, port.mac))
            members += [pair["ip_address"] for pair in pairs]
            ours.setup_arp_spoofing_protection(port.name, details_of(port))
            assert messages._wiring(details_of(port)) == messages._wiring_now(as_pulled(port))
        bench.filter(members)
        run("conntrack -I -s 10.9.0.1 -d 10.7.0.5 -p udp --sport 1 --dport 1 -t 99 -w 4097")

        assert len(members) > 10
        for program in (*IPTABLES, "ebtables"):
            assert bench.differences(program, ours) == []
        sets = wanted.sets(bench.firewall)
        assert not list(in_sets(sets, saved.parse_sets(saved.save_sets(sets)), {}))
        assert len(review.find(scene_of(bench), None, [])) <= 1


def as_pulled(port):
    """Return it with its pairs as they come out of `bulk_pull`."""
    from neutron.objects.port.extensions.allowedaddresspairs import AllowedAddressPair as Pair

    stored = (Pair.modify_fields_from_db(pair) for pair in port.record["allowed_address_pairs"])
    pairs = [Pair.obj_from_primitive(Pair(**pair).obj_to_primitive()) for pair in stored]
    return SimpleNamespace(
        **dict.fromkeys(("admin_state_up", "qos_policy_id", "qos_network_policy_id", "security")),
        device_owner="compute:x",
        mac_address=port.mac,
        fixed_ips=[SimpleNamespace(ip_address=address) for address in port.fixed],
        allowed_address_pairs=pairs,
    )
