"""Remembers when a neighbour table's count of overflows last grew. No I/O."""

from __future__ import annotations

import math

from scanner.core.retry import Clock
from scanner.netlink.queries import NeighbourTable

_RECENT = 300.0  # seconds


class Overflows:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seen: dict[str, tuple[int, float]] = {}  # by family

    def is_recent(self, table: NeighbourTable) -> bool:
        """Those from before the first call may be years old."""
        count, grew_at = self._seen.get(table.family, (table.overflows, -math.inf))
        grew_at = self._clock() if table.overflows > count else grew_at
        self._seen[table.family] = table.overflows, grew_at
        return self._clock() < grew_at + _RECENT
