"""Counts waits by their length, as Prometheus wants them. No I/O."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any


class Histogram:
    def __init__(self, limits: Sequence[float]) -> None:
        self._limits = limits
        self._counts = [0] * (len(limits) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(self._limits, seconds)] += 1
        self._sum += seconds

    def report(self) -> dict[str, Any]:
        limits = [*map(str, self._limits), "+Inf"]
        return {"buckets": dict(zip(limits, itertools.accumulate(self._counts))), "sum": self._sum}
