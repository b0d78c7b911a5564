"""Writing down a scene, and going through the connections with it."""

import json
from types import SimpleNamespace

import pytest

from scanner.core.link import Link
from scanner.netlink.connections import Connection, Flow
from scanner.neutron.firewall import review
from scanner.neutron.firewall.judge import Port
from scanner.neutron.firewall.review import Bridge, Scene
from scanner.neutron.firewall.scene import Host, scene_for
from tests.unit.neutron.rules import firewall, guest, packed, tcp

A, A6, UNSURE, FAR, HOST = "10.0.0.1", "2001:db8::1", "10.0.0.2", "192.0.2.9", "10.0.0.254"
PORTS = [
    guest("a", A, ["--match-set friends src -j RETURN"], egress=[]),
    guest("a6", A6),
    guest("unsure", UNSURE, has_hole=True),
    Port("uplink"),
]
BRIDGES = [Bridge(7, PORTS, is_routed=False), Bridge(8, PORTS[:1], is_routed=True)]
SCENE = json.loads(json.dumps(Scene(BRIDGES, {"friends": ["192.0.2.1"]}, [HOST])))


class Table:
    """The kernel's connections. Each one's key is its number."""

    def __init__(self):
        self.connections, self.liberal = {}, []

    def add(self, flow, zone=7, forwarded=None):
        key = bytes([len(self.connections)])
        self.connections[key] = Connection(key, zone, flow, forwarded or flow, bool(forwarded))
        return key.hex()

    def in_zones(self):
        return self.connections.values()

    def with_keys(self, keys):
        return [self.connections[key] for key in keys]

    def delete(self, key):
        del self.connections[key]

    def ignore_window(self, key):
        self.liberal.append(key.hex())

    def close(self):
        pass


@pytest.fixture
def table(monkeypatch):
    table = Table()
    monkeypatch.setattr(review, "Connections", lambda: table)
    return table


@pytest.mark.parametrize(
    ("connection", "verdicts"),
    [
        ({"flow": tcp(FAR, A)}, [("a", True)]),
        ({"flow": tcp("192.0.2.1", A)}, []),
        ({"flow": tcp(FAR, UNSURE)}, [("unsure", False)]),
        ({"flow": tcp(FAR, A), "zone": 9}, []),
        ({"flow": tcp(A, FAR), "zone": 8}, [("a", False)]),
        ({"flow": tcp(HOST, A)}, []),
        ({"flow": tcp(A, HOST)}, []),
        ({"flow": tcp(FAR, "198.51.100.1"), "forwarded": tcp(FAR, A)}, [("a", False)]),
    ],
    ids=["forbidden", "allowed", "hole", "other zone", "routed", "from host", "to host", "NAT"],
)
def test_which_connections_are_suspects(table, connection, verdicts):
    table.add(**connection)

    assert [suspect[:2] for suspect in review.find(SCENE, None, [])] == verdicts
    assert table.connections


@pytest.mark.parametrize(
    ("flow", "words"),
    [
        (tcp(FAR, A), f"-f ipv4 -p tcp -s {FAR} -d {A} --dport 22"),
        (tcp(FAR, A)._replace(protocol=17), f"-f ipv4 -p udp -s {FAR} -d {A} --dport 22"),
        (Flow(47, packed(FAR), packed(A)), f"-f ipv4 -p 47 -s {FAR} -d {A}"),
        (Flow(58, packed("2001:db8::9"), packed(A6)), f"-f ipv6 -p icmpv6 -s 2001:db8::9 -d {A6}"),
    ],
)
def test_a_suspect_has_the_command_that_cuts_it(table, flow, words):
    table.add(tcp(FAR, A))
    key = table.add(flow)

    (suspect,) = review.find(SCENE, [key], [])

    assert (suspect.key, suspect.command) == (key, f"conntrack -D -w 7 {words}")


def test_a_review_lists_only_so_many(table, monkeypatch):
    monkeypatch.setattr(review, "MOST_CERTAIN", 3)
    for flow in [tcp(FAR, UNSURE)] * 101 + [tcp(FAR, A)] * 4:
        table.add(flow)
    table.add(tcp(A, FAR), zone=8)

    taps = [suspect.tap for suspect in review.find(SCENE, None, [])]

    assert taps == ["unsure"] * 100 + ["a"] * 4  # three certain ones, and one in doubt


def test_only_tcp_in_a_zone_that_was_open_ignores_its_window(table):
    allowed = tcp("192.0.2.1", A)
    key = table.add(allowed)
    table.add(allowed, zone=8)
    table.add(allowed._replace(protocol=17))

    review.find(SCENE, None, [7])

    assert table.liberal == [key]


def test_a_cut_judges_again_and_takes_only_the_certain_ones_that_were_named(table):
    flows = tcp(FAR, A), tcp(FAR, A), tcp(FAR, UNSURE), tcp("192.0.2.1", A), tcp(FAR, A)
    keys = [table.add(flow) for flow in flows]

    count, left = review.cut(SCENE, keys[:-1])

    assert (count, [suspect.key for suspect in left]) == (2, [keys[2]])
    assert [key.hex() for key in table.connections] == keys[2:]


def scene(masters, reviewed=("tapa",), down=(), routed=(), holes=(), **record):
    """tapa and tapb have filters and share a zone, tapc has another, and tapd has no filters."""
    zones = {"tapa": 7, "tapb": 7, "tapc": 8, "tape": None}
    filtered = {tap: {"device": tap, "fixed_ips": [A], **record} for tap in zones}

    def zone_of(port, create=True):
        assert create is False
        return zones[port["device"]]

    neutrons = firewall(
        {"ia": ["-j DROP"], "oa": ["-j RETURN"], "ib": ["-j LOG"]},
        sets={"friends": {FAR}},
        filtered_ports=filtered,
        ports={**filtered, "tapd": {"fixed_ips": [UNSURE]}},
        ipconntrack=SimpleNamespace(get_device_zone=zone_of),
    )
    links = {n: Link(n, 0, None, None, masters[n], 1500, n not in down) for n in masters}
    return scene_for(set(reviewed), neutrons, Host(links, [HOST], set(routed), set(holes)))


def test_a_scene_has_each_port_of_the_bridge_with_neutrons_rules():
    found = scene({"tapa": 1, "tapb": 1, "tapd": 1, "eth0": 1}, holes=["tapb"])

    ports = [
        Port("tapa", [A], {"iptables": {"i": ["-j DROP"], "o": ["-j RETURN"], "s": []}}, True),
        Port("tapb", [A], {"iptables": {"i": ["-j LOG"], "o": [], "s": []}}, has_hole=True),
        Port("tapd", [UNSURE]),
        Port("eth0", []),
    ]
    assert found == Scene([Bridge(7, ports, is_routed=False)], {"friends": [FAR]}, [HOST])


@pytest.mark.parametrize(
    ("masters", "others", "bridges"),
    [
        ({"tapa": 1, "tapc": 2}, {}, {7: ["tapa"]}),
        ({"tapa": 1, "tapc": 2}, {"reviewed": ["tapa", "tapc"]}, {7: ["tapa"], 8: ["tapc"]}),
        ({"tapa": 1, "tapb": 2, "eth0": 2}, {}, {7: ["eth0", "tapa", "tapb"]}),
        ({"tapa": 1, "eth0": 1}, {"down": ["eth0"]}, {7: ["tapa"]}),
        ({"tapa": None, "eth0": None, "eth1": 1}, {}, {7: []}),
        ({"eth0": 1}, {}, {}),
        ({"tapd": 1, "tape": 1}, {"reviewed": ["tapd", "tape"]}, {}),
    ],
    ids=["one", "two", "moved", "down", "no bridge", "gone", "no zone"],
)
def test_which_links_a_scene_has(masters, others, bridges):
    found = scene(masters, **others).bridges

    assert {zone: sorted(port.name for port in ports) for zone, ports, _ in found} == bridges


@pytest.mark.parametrize(("routed", "is_routed"), [([1], True), ([2], False)])
def test_a_scene_says_whether_the_host_routes_for_a_bridge(routed, is_routed):
    assert scene({"tapa": 1}, routed=routed).bridges[0].is_routed is is_routed


@pytest.mark.parametrize(("is_enabled", "addresses"), [(True, [A]), (False, [])])
def test_only_an_enabled_port_owns_its_addresses(is_enabled, addresses):
    assert scene({"tapa": 1}, admin_state_up=is_enabled).bridges[0].ports[0].fixed_ips == addresses
