"""The record of one kernel interface."""

from __future__ import annotations

from typing import Any, NamedTuple

MAX_NAME_BYTES = 15
MAX_BRIDGE_PORTS = 1023


class _LinkFields(NamedTuple):
    name: str
    ifindex: int
    mac: str | None
    kind: str | None
    master: int | None  # the ifindex of its bridge
    mtu: int
    up: bool  # the administrative flag


class Link(_LinkFields):
    """A link as the kernel described it at one instant.

    It unpacks and compares as a tuple of seven. `carrier` is not one of those.
    """

    carrier = False  # it is up, and something is at its other end

    def _replace(self, **fields: Any) -> Link:
        carrier = fields.pop("carrier", self.carrier)
        link = super()._replace(**fields)
        if carrier:
            link.carrier = True
        return link


def name_to_bytes(name: str) -> bytes:
    """Return the kernel's spelling of a name, which need not be UTF-8."""
    return name.encode("utf-8", "surrogateescape")
