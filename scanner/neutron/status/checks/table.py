"""The checks, one row each, in the order of a frame's path. docs/troubleshooting.md follows it.

What a repair can put right is not here: `host.compare` finds that.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

from scanner.neutron.status.checks import capacity, links, neutrons, others, server
from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Fails, Finding


class Round(enum.Enum):
    """The checks that run together, since they read the same things."""

    LINKS = enum.auto()  # on the loop's thread: the links, and Neutron's memory
    COUNTS = enum.auto()  # there too: a few numbers
    RULES = enum.auto()  # on a thread of their own, since they run programs
    SERVER = enum.auto()  # for a port's view, once the server has answered


class Check(NamedTuple):
    name: str
    find: Callable[[Facts], Iterable[Finding]]
    round: Round
    fails: Fails = Fails.HOST


CHECKS = (
    Check("carrier", links.carrier, Round.LINKS, Fails.PORT),
    Check("tap-mtu", links.tap_mtu, Round.LINKS),
    Check("qdisc", links.qdiscs, Round.LINKS),
    Check("macvtap", links.macvtaps, Round.LINKS),
    Check("bridge-port", links.bridge_ports, Round.LINKS),
    Check("firewall-driver", neutrons.firewall_driver, Round.LINKS),
    Check("address-group", neutrons.address_groups, Round.LINKS),
    Check("zone", neutrons.zones, Round.LINKS),
    Check("connection-table", capacity.connections, Round.COUNTS),
    Check("guest-drop", others.guests, Round.RULES),
    Check("uplink", links.uplinks, Round.LINKS),
    Check("second-segment", links.second_segments, Round.LINKS),
    Check("route", links.routes, Round.LINKS),
    Check("neighbour-table", capacity.neighbours, Round.COUNTS),
    Check("tunnel-drop", others.tunnels, Round.RULES),
    Check("other-rules", others.other_tables, Round.RULES, Fails.NOTHING),
    Check("server", server.server_port, Round.SERVER, Fails.PORT),
)
