"""The record of one kernel interface."""

from __future__ import annotations

from typing import NamedTuple, Optional

MAX_NAME_BYTES = 15


class Link(NamedTuple):
    """A link as the kernel described it at one instant."""

    name: str
    ifindex: int
    mac: str | None
    kind: str | None
    master: int | None  # the ifindex of its bridge
    mtu: int
    up: bool  # the administrative flag, not carrier


# A table that many scans share, and what has differed from it since; None is gone.
FrozenLinks = tuple[dict[str, Link], dict[str, Optional[Link]]]


def name_to_bytes(name: str) -> bytes:
    """Return the kernel's spelling of a name, which need not be UTF-8."""
    return name.encode("utf-8", "surrogateescape")
