"""A polling scan of Neutron's kind, to compare ours with."""

from __future__ import annotations

import socket


class Poller:
    """Lists the taps, then reads each one's ifindex as its stamp, as today's Neutron does."""

    def __init__(self) -> None:
        self.stamps: dict[str, int | None] = {}

    def names(self) -> list[str]:
        return [name for _, name in socket.if_nameindex() if name.startswith("tap")]

    def stamp(self, name: str) -> int | None:
        try:
            return socket.if_nametoindex(name)
        except OSError:
            return None

    def poll(self, names: list[str] | None = None) -> dict[str, set[str]]:
        """Scan. Passing `names` splits the two steps, for a change to fall between."""
        old = self.stamps
        new = self.stamps = {n: self.stamp(n) for n in (self.names() if names is None else names)}
        return {
            "added": new.keys() - old.keys(),
            "updated": {name for name in new if name in old and old[name] != new[name]},
            "removed": old.keys() - new.keys(),
        }
