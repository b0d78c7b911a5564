"""The record of one kernel interface."""

from __future__ import annotations

from typing import NamedTuple

MAX_NAME_BYTES = 15
MAX_BRIDGE_PORTS = 1023


class Link(NamedTuple):
    """A link as the kernel described it at one instant."""

    name: str
    ifindex: int
    mac: str | None
    kind: str | None
    master: int | None  # the ifindex of its bridge
    mtu: int
    up: bool  # the administrative flag
    carrier: bool = False  # it is up, and something is at its other end


def name_to_bytes(name: str) -> bytes:
    """Return the kernel's spelling of a name, which need not be UTF-8."""
    return name.encode("utf-8", "surrogateescape")
