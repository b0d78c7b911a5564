"""Goes through the kernel's connections with a `Judge`. It runs in a root process of its own."""

from __future__ import annotations

import collections
import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from scanner.netlink.connections import Connection, Connections
from scanner.neutron.firewall.judge import Judge, Port

MOST_CERTAIN = 5000  # in one review, as the loop waits while they are cut
_MOST_IN_DOUBT = 100  # for each tap
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmpv6"}


class Bridge(NamedTuple):
    """It goes to the root process as JSON."""

    zone: int
    ports: Sequence[Port]
    is_routed: bool


class Scene(NamedTuple):
    """All that a connection is judged by, as of one instant. It goes there as JSON too."""

    bridges: Sequence[Bridge]
    sets: Mapping[str, Sequence[str]]
    host_addresses: Sequence[str]


class Suspect(NamedTuple):
    """A connection that a port's rules forbid, if it passes that port."""

    tap: str
    is_certain: bool
    key: str  # in hex
    command: str  # with which an operator cuts it, and its like from other source ports


def find(scene: Sequence[Any], keys: Sequence[str] | None, open_zones: Sequence[int]) -> list[Any]:
    """Return the suspects among the connections with `keys`, or else among all.

    The packets in `open_zones` may have bypassed the table. Their TCP connections are told to
    ignore their windows, or the filters would take those packets for invalid.
    """
    suspects: list[Suspect] = []
    in_doubt, certain = collections.Counter[str](), 0
    with contextlib.closing(Connections()) as table:
        found = table.in_zones() if keys is None else table.with_keys(map(bytes.fromhex, keys))
        for connection, suspect in _judged(Scene(*scene), found):
            if connection.zone in open_zones and connection.sent.protocol == socket.IPPROTO_TCP:
                table.ignore_window(connection.key)
            if suspect and suspect.is_certain:
                certain += 1
                suspects += [suspect] if certain <= MOST_CERTAIN else []
            elif suspect:
                in_doubt[suspect.tap] += 1
                suspects += [suspect] if in_doubt[suspect.tap] <= _MOST_IN_DOUBT else []
    return suspects


def cut(scene: Sequence[Any], keys: Sequence[str]) -> tuple[int, list[Suspect]]:
    """Judge some connections again, and cut the certain ones. Return how many, and the others."""
    count, left = 0, []
    with contextlib.closing(Connections()) as table:
        found = table.with_keys(map(bytes.fromhex, keys))
        for connection, suspect in _judged(Scene(*scene), found):
            if suspect and suspect.is_certain:
                table.delete(connection.key)
                count += 1
            elif suspect:
                left.append(suspect)
    return count, left


def _judged(
    scene: Scene, connections: Iterable[Connection]
) -> Iterator[tuple[Connection, Suspect | None]]:
    judges = {
        zone: Judge([Port(*port) for port in ports], scene.sets, is_routed)
        for zone, ports, is_routed in scene.bridges
    }
    # The host's own address can be on a flat network's bridge, and so in that one's zone.
    hosts = {ipaddress.ip_address(address).packed for address in scene.host_addresses}
    for connection in connections:
        flow, judge = connection.forwarded, judges.get(connection.zone)
        is_hosts = flow.source in hosts or flow.destination in hosts
        if judge and not is_hosts and (verdict := judge.verdict(flow)):
            # NAT may have had it routed, and a routed packet meets no security group.
            is_certain = verdict.is_certain and not connection.is_translated
            key = connection.key.hex()
            yield connection, Suspect(verdict.tap, is_certain, key, _command(connection))
        else:
            yield connection, None


def _command(connection: Connection) -> str:
    flow = connection.sent
    source, destination = map(ipaddress.ip_address, (flow.source, flow.destination))
    protocol = _PROTOCOLS.get(flow.protocol, flow.protocol)
    port = f" --dport {flow.destination_port}" if protocol in ("tcp", "udp") else ""
    ends = f"-f ipv{source.version} -p {protocol} -s {source} -d {destination}"
    return f"conntrack -D -w {connection.zone} {ends}{port}"
