"""What the agent counts about its own work. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scanner.agent.decide import PendingEvent, State
from scanner.core.histogram import Histogram
from scanner.notify.event import FAILED, PLUGGED, UNPLUGGED

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0)


class Counters:
    def __init__(self) -> None:
        self.failed_attempts = 0
        self._events = dict.fromkeys((PLUGGED, UNPLUGGED, FAILED), 0)
        self._time_to_plugged = Histogram(BUCKETS)
        self._pluggable_at: dict[str, float] = {}

    def count(
        self, device: str, state: State, events: Iterable[PendingEvent], seen: float, now: float
    ) -> None:
        """Take one step's outcome; `seen` is when the loop learned of its cause."""
        since = self._pluggable_at.pop(device, seen)
        for pending in events:
            self._events[pending.event] += 1
            if pending.event == PLUGGED:
                self._time_to_plugged.add(now - since)
        if state.plug_reason and state.port and state.port.admin_state_up:
            self._pluggable_at[device] = since

    def report(self) -> dict[str, Any]:
        return {
            "events": self._events.copy(),
            "failed_attempts": self.failed_attempts,
            "time_to_plugged": self._time_to_plugged.report(),
        }
