"""What differs in a network's links, and what a repair may do about it.

Each case has a kind of network, the damage, and the differences. Each of those has its subject,
some of its words, and its remedy or else some words of its advice.
"""

import pytest

from scanner.neutron.host.compare.links import in_links, left_alone
from scanner.neutron.host.state import HIDING, Action, Use, Verb
from tests.unit.neutron.hosts import IPTABLES, LOCAL_IP, NETWORKS, NONE, SAFE, TUNNEL, observed

DOWN, OFF = {"up": False}, {"master": None}
HOSTS_BRIDGE, HOSTS_UPLINK = {"brq1": Use.CONFIGURED}, {"uplink": Use.CONFIGURED}
ORPHAN = {"tapa": OFF, "lost": {"tapa": SAFE}}
UNFILTERED = SAFE._replace(programs=NONE, programs_ever=NONE)
EXPOSED = SAFE._replace(hidden=NONE, exposed=frozenset(HIDING))
UPLINK, MTU, FILTERING = "the uplink of brq1", "the MTU of brq1", "the filtering on brq1"
SETTINGS, OLD_TUNNEL = "the settings of uplink", {"uplink": TUNNEL._replace(local="192.0.2.7")}

MAKE_BRIDGE = Action(Verb.MAKE_BRIDGE, "brq1")
FILTER = Action(Verb.FILTER_BRIDGE, "brq1", ("iptables",))
HIDE = Action(Verb.HIDE_HOST, "brq1", ("arp_announce", "arp_ignore", "disable_ipv6"))
ATTACH_TAP, ATTACH_UPLINK = (Action(Verb.ATTACH, name, "brq1") for name in ("tapa", "uplink"))
DETACH = Action(Verb.DETACH, "uplink")


def make_uplink(*segment):
    return [Action(Verb.MAKE_UPLINK, "uplink", segment)]


def set_mtu(mtu, *links):
    return [Action(Verb.SET_MTU, link, mtu) for link in links]


def build(kind, wanted=(), **damage):
    network = NETWORKS[kind]._replace(**dict(wanted))
    return network, observed(network, **damage)


TAPS = {
    "gone": ("vxlan", {"tapa": None}),
    "disabled": ("vxlan", {"wanted": {"taps": {"tapa": False}}, "tapa": DOWN}),
    "down": ("vxlan", {"tapa": DOWN}, ("tapa", "tapa is down", "ip link set tapa up")),
    "isolated": ("vxlan", {"tapa": OFF}, ("tapa", "is on no bridge", "set tapa master brq1")),
    "a veth, isolated": ("vxlan", {"tapa": {**OFF, "kind": "veth"}}, ("tapa", "on no", "master")),
    "moved": ("vxlan", {"tapa": {"master": "br0"}}, ("tapa", "is on br0", "hard-reboot")),
    "no guest's kind": (
        "vxlan",
        {"tapa": {**OFF, "kind": "dummy"}},
        ("tapa", "on no", "rename it"),
    ),
    "misnamed": (
        "vxlan",
        {"wanted": {"misnamed": ["tapa"]}, "tapa": OFF},
        ("tapa", "", "rename it"),
    ),
    "a macvtap, down": ("macvtap", {"tapa": {**DOWN, "kind": "macvtap"}}, ("tapa", "", "tapa up")),
    "after others that are sound": (
        "vxlan",
        {
            "wanted": {"taps": {"tapb": False, "tapc": True, "tapa": True}},
            "tapb": {},
            "tapc": {"master": "brq1"},
            "tapa": DOWN,
        },
        ("tapa", "is down", "tapa up"),
    ),
    "it lost another bridge": (
        "vxlan",
        {"tapa": OFF, "lost": {"tapa": SAFE._replace(name="br0")}},
        ("tapa", "is on no bridge", "master brq1"),
    ),
    "its segment has passed on": (
        "vxlan",
        {"wanted": {"has_segment": False}, "tapa": OFF, "uplink": None},
        ("tapa", "is on no bridge", "hard-reboot"),
        ("the network of brq1", "a newer network has its segment", "delete its taps"),
    ),
}
PARENTS = {
    "gone": ("vlan", {"eth0": None, "uplink": None}, ("eth0", "eth0 is gone", "bring it back")),
    "down": ("vlan", {"eth0": DOWN, "uplink": DOWN}, ("eth0", "eth0 is down", "bring it back")),
    "no carrier": ("macvtap", {"eth0": {"carrier": False}}, ("eth0", "has no carrier", "cable")),
    "flat, down": ("flat", {"uplink": {**DOWN, **OFF}}, ("uplink", "is down", "bring it back")),
    "flat, gone": ("flat", {"uplink": None, "uses": HOSTS_UPLINK}, ("uplink", "is gone", "back")),
    "flat, the host's, down": (
        "flat",
        {"uplink": DOWN, "uses": HOSTS_BRIDGE},
        ("uplink", "", "back"),
    ),
    "no address": ("vxlan", {"addresses": {}}, ("local_ip", LOCAL_IP, "change local_ip")),
    "mapped, no way out": (
        "mapped",
        {"bridge": SAFE._replace(other_ports={"eth0", "uplink"}), "eth0": DOWN, "uplink": DOWN},
        ("eth0", "is down", "bring it back"),
    ),
    "mapped, one way out": (
        "mapped",
        {"bridge": SAFE._replace(other_ports={"eth0", "uplink"}), "eth0": DOWN},
    ),
    "not mapped": ("local", {"bridge": SAFE._replace(other_ports={"eth0"}), "eth0": DOWN}),
}
UPLINKS = {
    "gone": (
        "vxlan",
        {"uplink": None},
        ("brq1", "uplink is gone", make_uplink("vxlan", "eth0", 7, 1400)),
    ),
    "gone, with an altname and no MTU": (
        "vlan",
        {"wanted": {"mapping": "alt", "mtu": None}, "uplink": None},
        ("brq1", "uplink is gone", make_uplink("vlan", "alt", 7, None)),
    ),
    "gone, from a small parent": (
        "vlan",
        {"uplink": None, "eth0": {"mtu": 1300}, "brq1": {"mtu": 1300}},
        ("brq1", "uplink is gone", make_uplink("vlan", "eth0", 7, 1300)),
        (MTU, "eth0 has MTU 1300, and this network needs 1400", "from 1400 to 1300"),
    ),
    "off": ("flat", {"uplink": OFF}, ("brq1", "uplink is off its bridge", [ATTACH_UPLINK])),
    "off, with its parent down": (
        "vlan",
        {"uplink": OFF, "eth0": DOWN},
        ("eth0", "is down", "bring it back"),
        ("brq1", "is off its bridge", [ATTACH_UPLINK]),
    ),
    "down": (
        "vlan",
        {"uplink": DOWN},
        ("brq1", "uplink is down", [Action(Verb.BRING_UP, "uplink")]),
    ),
    "last on another network's bridge": (
        "vlan",
        {"uplink": OFF, "last_masters": {"uplink": "brq2"}},
        ("brq1", "is off its bridge", [ATTACH_UPLINK]),
    ),
    "last on one that has the host's address": (
        "vlan",
        {"uplink": OFF, "last_masters": {"uplink": "brq2"}, "uses": {"brq2": Use.CONFIGURED}},
        (UPLINK, "uplink was on brq2", "disable and enable"),
    ),
    "on the operator's bridge": (
        "vlan",
        {"uplink": {"master": "br0", "mtu": 1000}, "last_masters": {"uplink": "br0"}},
        (UPLINK, "uplink is on br0", "disable and enable"),
    ),
    "the host's, and gone": (
        "vlan",
        {"uplink": None, "uses": HOSTS_UPLINK},
        (UPLINK, "uplink carries the host's own traffic", "disable and enable"),
    ),
    "the host's by an advertisement": (
        "flat",
        {"uplink": OFF, "uses": {"uplink": Use.LEARNT}},
        (UPLINK, "the host's own traffic", "disable and enable"),
    ),
    "off the host's bridge": (
        "vlan",
        {"uplink": OFF, "uses": {"brq1": Use.LEARNT}},
        (UPLINK, "the host's own traffic", "disable and enable"),
    ),
    "a tunnel, with a guest's advertisement": (
        "vxlan",
        {"uplink": OFF, "uses": {"uplink": Use.LEARNT}},
        ("brq1", "is off its bridge", [ATTACH_UPLINK]),
    ),
    "a tunnel, off the host's bridge": (
        "vxlan",
        {"uplink": OFF, "uses": HOSTS_BRIDGE},
        ("brq1", "is off its bridge", [ATTACH_UPLINK]),
    ),
    "the host's, and down": (
        "vlan",
        {"uplink": DOWN, "uses": HOSTS_BRIDGE},
        (UPLINK, "is down", "up"),
    ),
    "the host's, and wired by Neutron": ("flat", {"uses": HOSTS_UPLINK}),
    "put back, and then given a route": (
        "flat",
        {"uses": HOSTS_UPLINK, "put_back": {"uplink"}},
        (UPLINK, "has got an address or a route", [DETACH]),
    ),
    "put back, and given the bridge's address": (
        "flat",
        {"uses": HOSTS_BRIDGE, "put_back": {"uplink"}, "addresses": {"uplink": {LOCAL_IP}}},
        (UPLINK, "has got an address or a route", [DETACH]),
    ),
    "put back, under a bridge with an address": (
        "flat",
        {
            "uses": HOSTS_BRIDGE,
            "put_back": {"uplink"},
            "addresses": {"uplink": {"192.0.2.7"}, "brq1": {LOCAL_IP}},
        },
    ),
}
BRIDGES = {
    "gone": (
        "vxlan",
        {"brq1": None, **ORPHAN},
        ("brq1", "brq1 is gone; uplink is off its bridge; [tapa] lost their bridge", [MAKE_BRIDGE]),
    ),
    "down": ("local", {"brq1": DOWN}, ("brq1", "brq1 is down", [Action(Verb.BRING_UP, "brq1")])),
    "mapped, gone": ("mapped", {"brq1": None, **ORPHAN}, ("brq1", "is gone", "bridge_mappings")),
    "the host's, down": ("local", {"brq1": DOWN, "uses": HOSTS_BRIDGE}, ("brq1", "", "an address")),
    "no bridge": ("local", {"bridge": None, **ORPHAN}, ("brq1", "lost", "brq1 is no bridge")),
    "new and safe": (
        "vxlan",
        {"uplink": OFF, **ORPHAN},
        ("brq1", "lost", [ATTACH_UPLINK, ATTACH_TAP]),
    ),
    "new, and its tap is down": (
        "local",
        {**ORPHAN, "tapa": {**OFF, **DOWN}},
        ("tapa", "is down", "tapa up"),
        ("brq1", "lost", [ATTACH_TAP]),
    ),
    "new and exposed": ("vxlan", {"bridge": EXPOSED, **ORPHAN}, ("brq1", "lost", [HIDE])),
    "new and exposed, as the old was": (
        "vlan",
        {"bridge": EXPOSED, "tapa": OFF, "lost": {"tapa": EXPOSED}},
        ("brq1", "lost", [HIDE]),
    ),
    "flat, new and exposed": ("flat", {"bridge": EXPOSED, **ORPHAN}, ("brq1", "lost", [HIDE])),
    "flat, exposed as the old was": (
        "flat",
        {"bridge": EXPOSED, "tapa": OFF, "lost": {"tapa": EXPOSED}},
        ("brq1", "lost", [ATTACH_TAP]),
    ),
    "mapped, new and safe": ("mapped", ORPHAN, ("brq1", "lost", [ATTACH_TAP])),
    "mapped, new and exposed": ("mapped", {"bridge": EXPOSED, **ORPHAN}, ("brq1", "", "had arp_")),
    "the host's, exposed as the old was": (
        "local",
        {"bridge": EXPOSED, "uses": HOSTS_BRIDGE, "tapa": OFF, "lost": {"tapa": EXPOSED}},
        ("brq1", "lost", [ATTACH_TAP]),
    ),
    "new, with an address": (
        "local",
        {"bridge": SAFE._replace(use=Use.CONFIGURED), **ORPHAN},
        ("brq1", "lost", "it has an address of the host"),
    ),
    "new, with an address as the old had": (
        "mapped",
        {
            "bridge": SAFE._replace(use=Use.LEARNT),
            "tapa": OFF,
            "lost": {"tapa": SAFE._replace(use=Use.LEARNT)},
        },
        ("brq1", "lost", [ATTACH_TAP]),
    ),
    "new, with a new way out": (
        "vlan",
        {"bridge": SAFE._replace(other_ports={"eth0"}), "uplink": OFF, "lost": {"uplink": SAFE}},
        ("brq1", "is off", "did not lead to eth0"),
    ),
    "new, with the old ways out": (
        "vlan",
        {
            "bridge": SAFE._replace(other_ports={"eth0", "uplink"}),
            "tapa": OFF,
            "lost": {"tapa": SAFE._replace(other_ports={"eth0"})},
        },
        ("brq1", "lost", [ATTACH_TAP]),
    ),
    "new and unfiltered": (
        "vxlan",
        {"bridge": UNFILTERED, **ORPHAN},
        (FILTERING, "bridge-nf-call-iptables is off", [FILTER]),
        ("brq1", "lost", [FILTER]),
    ),
    "mapped, new and unfiltered": (
        "mapped",
        {"bridge": UNFILTERED, **ORPHAN},
        (FILTERING, "is off", "set it to 1"),
        ("brq1", "lost", "iptables would not see its traffic"),
    ),
    "mapped, unfiltered as the old was": (
        "mapped",
        {"bridge": UNFILTERED, "tapa": OFF, "lost": {"tapa": UNFILTERED}},
        (FILTERING, "is off", "set it to 1"),
        ("brq1", "lost", [ATTACH_TAP]),
    ),
    "mapped, unfiltered, with no groups": (
        "mapped",
        {"wanted": {"programs": NONE}, "bridge": UNFILTERED, **ORPHAN},
        ("brq1", "lost", [ATTACH_TAP]),
    ),
}
SWITCHES = {
    "off": (
        "vxlan",
        {"bridge": UNFILTERED},
        (FILTERING, "no security group is in force", [FILTER]),
    ),
    "never on": ("vxlan", {"bridge": UNFILTERED, "programs_ever": NONE}, (FILTERING, "", "set it")),
    "no module": (
        "vxlan",
        {"bridge": UNFILTERED, "can_filter_bridges": False},
        (FILTERING, "is off", "modprobe br_netfilter"),
    ),
    "mapped, never on": ("mapped", {"bridge": UNFILTERED}, (FILTERING, "is off", "set it to 1")),
    "mapped, once on": (
        "mapped",
        {"bridge": UNFILTERED._replace(programs_ever={*IPTABLES, "ip6tables"})},
        (FILTERING, "is off", [FILTER]),
    ),
}
TUNNELS = {
    "its address has passed to the new one": (
        "vxlan",
        {"tunnels": OLD_TUNNEL},
        (SETTINGS, f"local_ip 192.0.2.7 and not {LOCAL_IP}", [Action(Verb.DELETE, "uplink")]),
    ),
    "the host has both addresses": (
        "vxlan",
        {"tunnels": OLD_TUNNEL, "addresses": {"eth0": {LOCAL_IP, "192.0.2.7"}}},
        (SETTINGS, "local_ip", "ip link delete uplink"),
    ),
    "the host has neither": (
        "vxlan",
        {"tunnels": OLD_TUNNEL, "addresses": {}},
        ("local_ip", LOCAL_IP, "give it back"),
        (SETTINGS, "local_ip", "ip link delete uplink"),
    ),
    "other settings": (
        "vxlan",
        {"tunnels": {"uplink": TUNNEL._replace(local=None, port=8472, answers_arp=True)}},
        (SETTINGS, "has udp_dstport 8472 and not 4789, arp_responder True and", "ip link delete"),
    ),
    "any address will do": ("vxlan", {"wanted": {"tunnel": TUNNEL._replace(local=None)}}),
    "the host's": ("vxlan", {"tunnels": OLD_TUNNEL, "uses": HOSTS_UPLINK}),
}
SMALL, LARGE = {"mtu": 1300}, {"mtu": 1450}
MTUS = {
    "small": (
        "vlan",
        {"uplink": SMALL, "brq1": {"mtu": 1280}},
        (MTU, "uplink has MTU 1300 and not 1400; brq1 has", set_mtu(1400, "uplink", "brq1")),
    ),
    "large": (
        "vxlan",
        {"uplink": LARGE, "brq1": LARGE},
        (MTU, "1450", set_mtu(1400, "uplink", "brq1")),
    ),
    "large, as is a tap's": ("vxlan", {"uplink": LARGE, "brq1": LARGE, "tapa": LARGE}),
    "a large VLAN": ("vlan", {"uplink": LARGE}),
    "a large physical link": ("flat", {"uplink": LARGE}),
    "a small mapped bridge": ("mapped", {"brq1": SMALL}),
    "none is wanted": ("vxlan", {"wanted": {"mtu": None}, "brq1": SMALL}),
    "too small for IPv6": (
        "local",
        {"wanted": {"mtu": 1280}, "brq1": {"mtu": 1279}},
        (MTU, "1279", [*set_mtu(1280, "brq1"), Action(Verb.HIDE_HOST, "brq1", ("disable_ipv6",))]),
    ),
    "too small for IPv6, and to stay so": (
        "local",
        {"wanted": {"mtu": 1200}, "brq1": {"mtu": 1100}},
        (MTU, "1100", set_mtu(1200, "brq1")),
    ),
    "the host's bridge is too small for IPv6": (
        "vxlan",
        {"uplink": SMALL, "brq1": {"mtu": 1100}, "uses": HOSTS_BRIDGE},
        (MTU, "1300", set_mtu(1400, "uplink")),
    ),
    "no room for the headers": (
        "vxlan",
        {"eth0": {"mtu": 1449}},
        (MTU, "and not 1399", set_mtu(1399, "uplink", "brq1")),
    ),
    "no room for IPv6's headers": (
        "vxlan",
        {
            "wanted": {"local_ip": "fd00::1"},
            "addresses": {"eth0": {"fd00::1"}},
            "eth0": {"mtu": 1370},
            "uplink": SMALL,
            "brq1": SMALL,
        },
        (MTU, "eth0 has MTU 1370, and this network needs 1470", "from 1400 to 1300"),
    ),
}
TABLES = {
    "sound": {kind: (kind, {}) for kind in NETWORKS},
    "tap": TAPS,
    "parent": PARENTS,
    "uplink": UPLINKS,
    "bridge": BRIDGES,
    "switch": SWITCHES,
    "tunnel": TUNNELS,
    "MTU": MTUS,
}
CASES = {f"{part}: {name}": case for part in TABLES for name, case in TABLES[part].items()}


@pytest.mark.parametrize("case", CASES)
def test_what_differs(case):
    kind, damage, *expected = CASES[case]
    network, host = build(kind, **damage)

    found = in_links([network], host)

    assert [each.subject for each in found] == [subject for subject, _, _ in expected]
    for each, (subject, words, outcome) in zip(found, expected):
        assert words in each.what and each.taps == ["tapa"]
        assert each.is_hole is (subject == FILTERING)
        if isinstance(outcome, str):
            assert outcome in each.advice and list(each.remedy) == []
        else:
            assert (each.remedy, each.advice) == (outcome, "")


@pytest.mark.parametrize(("open_tap", "remedy"), [("tapa", []), ("tapb", [ATTACH_TAP])])
def test_no_guest_goes_onto_a_bridge_while_its_filters_are_not_whole(open_tap, remedy):
    network, host = build("vxlan", **ORPHAN)

    (found,) = in_links([network], host, {open_tap})

    assert found.remedy == remedy and ("filters are whole" in found.advice) == (not remedy)


def test_networks_that_share_a_bridge_share_its_difference():
    one, host = build("mapped", tapa=OFF, tapb=OFF, lost={"tapa": SAFE, "tapb": SAFE})

    (found,) = in_links([one, one._replace(taps={"tapb": True})], host)

    assert found.taps == ["tapa", "tapb"]
    assert found.remedy == [ATTACH_TAP, ATTACH_TAP._replace(target="tapb")]


@pytest.mark.parametrize(
    ("kind", "damage", "taps"),
    [
        ("vxlan", {}, []),
        ("vxlan", {"brq1": None, "uplink": None, **ORPHAN}, []),
        ("vxlan", {"tapa": OFF}, ["tapa"]),
        ("flat", {"uses": HOSTS_UPLINK}, []),
        ("flat", {"uses": HOSTS_UPLINK, "uplink": OFF}, ["tapa"]),
        ("mapped", {"uses": HOSTS_BRIDGE, "uplink": None}, []),
        ("mapped", {"brq1": DOWN}, ["tapa"]),
    ],
)
def test_neutron_is_not_to_wire_a_tap_if_that_undoes_the_operators_work(kind, damage, taps):
    assert left_alone(*build(kind, **damage)) == taps
