"""Puts the kernel's events together, into the journey of each packet. No I/O.

A packet's events share an id, but only for a while: each copy that the bridge makes has another,
and so has a packet that the bridge hands to the host. Those are known again by their headers.
The kernel also gives an id out again, so a packet starts only where it passes a chain of ours.
"""

from __future__ import annotations

import collections
import dataclasses

from scanner.cli.trace import packets, probe
from scanner.cli.trace.packets import Packet
from scanner.netlink.traces import Event, Headers

SETTLE = 0.2  # seconds after which no more is heard of a packet
_MOST_OPEN, _MOST_LEGS, _MOST_STEPS = 2000, 1100, 200  # a bridge has up to 1,023 ports
_IN_FLIGHT = 300  # events; with several cores, that many may come between two of one packet

_Key = tuple[str, str, bytes]


@dataclasses.dataclass(eq=False)
class Leg:
    """A packet's way up to the bridge's decision, or that of one copy from there on."""

    journey: Journey = dataclasses.field(repr=False)
    hook: str  # at which it starts
    packet: Packet  # as it was last seen
    goes_to: int  # an ifindex, or 0
    steps: list[Event] = dataclasses.field(default_factory=list)  # in others' tables
    end: str | None = None  # "bridged", "routed" or "host", once it has passed every filter

    def drop(self) -> Event | None:
        return self.steps[-1] if self.steps and self.steps[-1].verdict == "drop" else None


@dataclasses.dataclass(eq=False)
class Journey:
    way: str
    packet: Packet  # as it was first seen
    began: float
    heard_at: int = 0  # how many events had been taken at its last one
    legs: list[Leg] = dataclasses.field(default_factory=list)


class Journeys:
    def __init__(self, table: str) -> None:
        self.has_lost_some = False
        self._table = table
        self._taken = 0
        self._open: collections.deque[Journey] = collections.deque()
        self._by_id: dict[int, Leg] = {}
        self._by_headers: dict[_Key, Journey] = {}
        self._changing_id: dict[_Key, Leg] = {}
        self._entering: dict[int, tuple[Headers, str | None]] = {}  # in our chains, with the way

    def take(self, event: Event, now: float) -> None:
        self._taken += 1
        if (event.place.family, event.place.table) == ("bridge", self._table):
            self._take_own(event, now)
        else:
            self._follow(event)
        if leg := self._by_id.get(event.id):
            leg.journey.heard_at = self._taken

    def lose(self) -> None:
        """Take it that the next events are lost. Forget the journeys that may have gone on.

        One that lacks its end would look like a drop.
        """
        self.has_lost_some = True
        is_over = self._taken - _IN_FLIGHT
        self._open = collections.deque(each for each in self._open if each.heard_at < is_over)
        self._entering, self._by_id, self._by_headers, self._changing_id = {}, {}, {}, {}

    def ended(self, now: float) -> list[Journey]:
        """Return those that are over, in their order. Every event up to `now` must be taken."""
        ended = []
        while self._open and self._open[0].began + SETTLE <= now:
            ended.append(self._open.popleft())
        if ended:
            self._forget()
        return ended

    def _take_own(self, event: Event, now: float) -> None:
        place = event.place
        if event.headers:
            self._entering[event.id] = event.headers, None
        if event.id not in self._entering:
            return
        if place.chain in probe.PICKED and event.verdict == "continue":
            self._entering[event.id] = self._entering[event.id][0], probe.PICKED[place.chain]
        if event.is_policy:
            self._enter(event.id, place.chain, *self._entering.pop(event.id), now)

    def _enter(self, number: int, hook: str, headers: Headers, way: str | None, now: float) -> None:
        if not (way or self._open):
            return
        packet, last = packets.read(headers), self._by_id.pop(number, None)
        key = _key(packet, headers)
        self._changing_id.pop(key, None)
        if hook == "postrouting":
            if last and not last.drop():
                last.packet, last.goes_to, last.end = packet, headers.goes_to, "bridged"
                self._by_id[number] = last
            return
        if way:
            if len(self._open) >= _MOST_OPEN:
                self.has_lost_some = True
                self._by_headers.pop(key, None)
                return
            self._open.append(journey := Journey(way, packet, now))
        elif hook == "prerouting":  # someone else has marked it
            self._by_headers.pop(key, None)
            return
        elif last and _is_under_way(last, hook):
            journey = last.journey
        elif key in self._by_headers and hook != "output":
            journey = self._by_headers[key]
        else:
            return
        if len(journey.legs) < _MOST_LEGS:
            leg = self._by_id[number] = Leg(journey, hook, packet, headers.goes_to)
            journey.legs.append(leg)
            self._by_headers[key] = journey
            if hook == "input" or packet.is_fragment:
                self._changing_id[key] = leg

    def _follow(self, event: Event) -> None:
        leg, headers, is_bridged = self._by_id.get(event.id), event.headers, _is_bridged(event)
        if headers and (leg or self._changing_id):
            packet = packets.read(headers)
            if not is_bridged and (moved := self._changing_id.pop(_key(packet, headers), None)):
                leg = self._by_id[event.id] = moved
            if leg and is_bridged and leg.goes_to and not headers.goes_to:
                del self._by_id[event.id]  # a new packet has its id
                return
            if leg and not leg.drop():
                leg.packet = packet
        if not leg or leg.drop():
            return
        if event.place.table == self._table:
            if event.place.chain == "input":
                leg.end = "host"
            elif leg.hook == "input" and headers:
                leg.end, leg.goes_to = "routed", headers.goes_to
        elif not event.place.table.startswith(probe.PREFIX) and event.verdict != "continue":
            leg.steps = [*leg.steps[1 - _MOST_STEPS :], event]

    def _forget(self) -> None:
        kept = set(self._open)
        self._by_id = {n: leg for n, leg in self._by_id.items() if leg.journey in kept}
        self._by_headers = {k: each for k, each in self._by_headers.items() if each in kept}
        self._changing_id = {k: leg for k, leg in self._changing_id.items() if leg.journey in kept}


def _is_under_way(leg: Leg, hook: str) -> bool:
    """Tell whether the packet that `leg` follows can come to `hook` next."""
    is_routed_back = (leg.end, hook) == ("routed", "output")
    return not leg.drop() and (is_routed_back or (leg.hook == "prerouting" and hook != "output"))


def _is_bridged(event: Event) -> bool:
    return event.place.family == "bridge"


def _key(packet: Packet, headers: Headers) -> _Key:
    """Return what neither copying, routing nor putting its fragments together changes."""
    return packet.source, packet.destination, headers.transport[:8]
