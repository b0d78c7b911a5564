"""The values that `compare` takes and gives. No I/O, and none of Neutron's objects."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

from scanner.core.link import Link
from scanner.netlink.queries import Tunnel
from scanner.neutron.firewall.saved import SavedTable

# What os-vif sets on a bridge that it makes, so that guests cannot reach the host through it.
HIDING = {"disable_ipv6": ("ipv6", 1), "arp_ignore": ("ipv4", 1), "arp_announce": ("ipv4", 2)}


class Network(NamedTuple):
    """What one network's wired ports need of the host."""

    id: str
    kind: str  # "vxlan", "vlan", "flat" or "local"
    segmentation_id: int | None
    mtu: int | None
    bridge: str | None  # macvtap has none
    is_mapped: bool  # the bridge is one of `bridge_mappings`
    uplink: str | None  # the bridge's way out
    parent: str | None  # the host's link under the uplink; for a flat network, the uplink itself
    taps: Mapping[str, bool]  # by device, whether its port is enabled
    filtered: Collection[str] = ()  # the taps that have security groups
    programs: Set[str] = frozenset()  # those of `IPTABLES` that must see the bridge's traffic
    tunnel: Tunnel | None = None
    local_ip: str | None = None
    has_segment: bool = True  # not once a newer network has the same VNI, VLAN or flat uplink
    mapping: str | None = None  # `parent` as the config has it, which may be an altname
    misnamed: Collection[str] = ()  # the taps whose names hold only the start of their ports' ids


class Use(enum.IntEnum):
    """Whether a link has ever had an address or a route of the host."""

    NONE = 0
    LEARNT = 1  # only from router advertisements
    CONFIGURED = 2


class Bridge(NamedTuple):
    """What a guest can reach from a bridge."""

    name: str
    hidden: Set[str] = frozenset()  # the settings of `HIDING` that are in force
    exposed: Set[str] = frozenset()  # those that exist, and are not
    programs: Set[str] = frozenset()  # those of `IPTABLES` that see its traffic
    programs_ever: Set[str] = frozenset()
    other_ports: Set[str] = frozenset()  # that are no taps
    use: Use = Use.NONE


class Observed(NamedTuple):
    """The host's links now, and what the agent has seen of their past."""

    links: Mapping[str, Link]  # by name; a macvtap also by its MAC
    names: Mapping[int, str]  # by ifindex
    bridges: Mapping[str, Bridge]
    tunnels: Mapping[str, Tunnel]
    addresses: Mapping[str, Set[str]]  # by link
    uses: Mapping[str, Use]
    lost: Mapping[str, Bridge]  # by link: the bridge that was deleted from under it
    last_masters: Mapping[str, str]
    put_back: Set[str]  # the uplinks that a repair has put on their bridges
    can_filter_bridges: bool
    programs_ever: Set[str]  # those of `IPTABLES` that have seen any bridge's traffic


class Jumps(NamedTuple):
    """Rules that lead, in this order, from a chain that all programs share to Neutron's."""

    chain: str
    rules: Sequence[str]
    tap: str | None = None  # if they are only one tap's


class Table(NamedTuple):
    """Neutron's part of one table of the firewall."""

    chains: Mapping[str, list[str]]
    jumps: Sequence[Jumps]
    prefixes: tuple[str, ...]  # any other chain that is named so is left over
    unknown: Set[str] = frozenset()  # but for these, whose taps are not set up yet
    owners: Mapping[str, str] = {}  # the tap of each chain that serves only one


class Found(NamedTuple):
    """The tables of one program, as the kernel has them."""

    tables: Mapping[str, SavedTable]
    unreadable: Mapping[str, str]  # why, by table
    writers: Mapping[tuple[str, str | None], str]  # the last, by table and chain; None for any
    spared_until: Mapping[
        str, float
    ] = {}  # the tables whose chains a script may be about to delete


class Guests(NamedTuple):
    """The names by which a rule can match a guest's traffic."""

    taps: Mapping[str, str]  # the bridge of each tap that Neutron filters
    other_taps: Collection[str]
    uplinks: Collection[str]
    addresses: Mapping[str, Collection[str]] = {}  # by tap
    bridges: Collection[str] = ()  # of all taps, with filters or without

    @property
    def all_taps(self) -> list[str]:
        return [*self.taps, *self.other_taps]


class Fault(NamedTuple):
    """One way in which one chain of a table differs."""

    chain: str
    what: str
    taps: Collection[str]  # that it affects
    commands: Sequence[str]  # none if they would undo someone's block


class Verb(enum.Enum):
    """`remedies` has a method for each."""

    MAKE_BRIDGE = enum.auto()
    MAKE_UPLINK = enum.auto()
    HIDE_HOST = enum.auto()
    FILTER_BRIDGE = enum.auto()
    BRING_UP = enum.auto()
    ATTACH = enum.auto()
    DETACH = enum.auto()
    SET_MTU = enum.auto()
    DELETE = enum.auto()
    WRITE_RULES = enum.auto()
    WRITE_SETS = enum.auto()
    ADD_ENTRIES = enum.auto()
    DELETE_ENTRIES = enum.auto()
    SET_LIMIT = enum.auto()


class Action(NamedTuple):
    verb: Verb
    target: str
    value: Any = None


class Difference(NamedTuple):
    subject: str  # its name in the log and the heartbeat. Each has a backoff of its own.
    what: str
    taps: Collection[str]  # that it affects
    remedy: Sequence[Action] = ()  # what can be done now. More may follow once that is done.
    advice: str = ""  # for the operator, where there is no remedy
    is_hole: bool = False  # the taps' filters may not be in force as Neutron made them
    is_notice: bool = False  # it may be no fault at all, so it makes nothing unsound
    not_before: float = 0.0  # its remedy would get in another program's way until then

    def __str__(self) -> str:
        return f"{self.what}; {self.advice}" if self.advice else self.what
