"""Counts packets by flow and fate, and notes which requests have had no answer. No I/O."""

from __future__ import annotations

import dataclasses
import ipaddress
from typing import Any

from scanner.cli.trace import packets
from scanner.cli.trace.fates import DROPPED, PASSED, Fate
from scanner.cli.trace.journeys import Journey
from scanner.cli.trace.packets import Packet
from scanner.cli.trace.port import Port

MOST_FLOWS = 500  # of each verdict, so that those which pass leave room for a drop
_ANSWER_TIME = 1.0  # seconds; a request that is younger at the end may yet be answered
_OTHER_WAY = {"in": "out", "out": "in"}
_USUAL = "rule", "basic", "connection", "unfiltered"  # the causes that need no look
_UNSPECIFIED = "0.0.0.0", "::"
_FOR_SERVERS = packets.DHCP_REQUEST, packets.ROUTER_REQUEST, packets.LISTENER, "igmp"

Row = dict[str, Any]
_Topic = tuple[object, ...]  # what a request and its answer have in common


@dataclasses.dataclass
class Flow:
    way: str
    packet: Packet  # from `as_flow`
    fate: Fate
    began: float
    topic: _Topic | None  # if it is a request
    count: int = 0


class Flows:
    """Its memory is bounded, whatever comes."""

    def __init__(self) -> None:
        self.left_out = 0  # packets
        self._flows: dict[str, dict[tuple[object, ...], Flow]] = {PASSED: {}, DROPPED: {}}
        self._latest: dict[tuple[str, Packet, str], Flow] = {}
        self._answers: dict[tuple[str, _Topic], str | None] = {}  # by the request's way: a verdict

    def add(self, journey: Journey, fate: Fate) -> Flow | None:
        """Count a packet, and return its flow if that is new."""
        way, packet = journey.way, journey.packet
        answered = _OTHER_WAY[way], _answers(packet) or ()
        if self._answers.get(answered, PASSED) != PASSED:
            self._answers[answered] = fate.verdict
        shared, flows = packets.as_flow(packet, fate.verdict == PASSED), self._flows[fate.verdict]
        # Only a connection's first packet meets the rule that admits it, or a rule for NAT.
        latest = self._latest.get((way, shared, fate.verdict))
        goes_on = fate.cause == "connection" or (fate.cause == "nat" and not fate.place)
        flow = latest if latest and goes_on else flows.get((way, shared, fate.why))
        if flow:
            flow.count += 1
            return None
        if len(flows) >= MOST_FLOWS:
            self.left_out += 1
            return None
        # Any other cause says more than "unanswered", and after NAT an answer has other ends.
        topic = _asks(packet) if fate.cause in _USUAL else None
        flow = flows[way, shared, fate.why] = Flow(way, shared, fate, journey.began, topic, 1)
        self._latest[way, shared, fate.verdict] = flow
        if topic:
            self._answers.setdefault((way, topic), None)
        return flow

    def rows(self, now: float, is_sampled: bool) -> list[Row]:
        """Return the flows, with those first that need a look."""
        rows = []
        for flow in (*self._flows[DROPPED].values(), *self._flows[PASSED].values()):
            rows.append(row := as_row(flow))
            answer = self._answers[flow.way, flow.topic] if flow.topic else PASSED
            if answer == DROPPED:
                row.update(answered=False, why=f"{row['why']}; its answer was dropped")
            elif answer is None and now - flow.began >= _ANSWER_TIME:
                what = "no answer was among the samples" if is_sampled else "no answer came"
                row.update(answered=False, cause="unanswered", why=f"{row['why']}; {what}")
            elif answer and flow.topic:
                row.update(answered=True)
        return sorted(rows, key=lambda row: (row["verdict"] == PASSED, row["cause"] in _USUAL))


def as_row(flow: Flow) -> Row:
    packet, fate = flow.packet, flow.fate
    return {
        "way": flow.way,
        "flow": packets.in_words(packet),
        **dict(zip(Packet._fields[:6], packet)),
        "packets": flow.count,
        "verdict": fate.verdict,
        "cause": fate.cause,
        "why": fate.why,
        "rule": fate.place and fate.place._asdict(),
        "answered": None,
    }


def is_for_others(journey: Journey, port: Port) -> bool:
    """Tell whether it is a broadcast that every guest gets, and that is meant for someone else."""
    packet = journey.packet
    if journey.way == "out" or not packet.is_multicast:
        return False
    if packet.kind == packets.ARP_REQUEST:
        return not port.has(packet.destination)
    if packet.kind != packets.NEIGHBOUR_REQUEST:
        return packet.kind in _FOR_SERVERS and "ingress" in port.chains  # so it is no server
    tail = _tail(packet.destination)
    is_link_local = any(mac.replace(":", "").endswith(tail.hex()) for mac in port.macs)
    start = packet.neighbour.ljust(12, b"\0")  # and one byte between the two is unknown
    guesses = (ipaddress.ip_address(start + bytes([byte]) + tail) for byte in range(256))
    networks = [network for network in port.networks() if network.version == 6]
    return not (is_link_local or any(guess in each for guess in guesses for each in networks))


def _asks(packet: Packet) -> _Topic | None:
    """A guest that only announces its address, or tests that it is free, expects no answer."""
    if packet.kind == packets.DHCP_REQUEST:
        return "dhcp", packet.version
    if packet.source in (*_UNSPECIFIED, packet.destination):
        return None
    if packet.opens_a_connection:
        return "tcp", packet.destination_end(), packet.source
    if packet.kind == packets.ARP_REQUEST:
        return "arp", packet.destination
    if packet.kind == packets.NEIGHBOUR_REQUEST:
        return "neighbour", packet.neighbour, _tail(packet.destination)
    return None


def _answers(packet: Packet) -> _Topic | None:
    if packet.kind == packets.DHCP_ANSWER:
        return "dhcp", packet.version
    if packet.protocol == "tcp":
        return "tcp", packet.source_end(), packet.destination
    if packet.kind == packets.ARP_ANSWER:
        return "arp", packet.source
    if packet.kind == packets.NEIGHBOUR_ANSWER:
        return "neighbour", packet.neighbour, _tail(packet.source)
    return None


def _tail(address: str) -> bytes:
    """Return the end of an IPv6 address, which is also that of the group that is asked for it."""
    return ipaddress.ip_address(address).packed[-3:]
