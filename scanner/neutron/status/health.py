"""Whether the loop runs and the server answers, from the calls that are made anyway. No I/O."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from scanner.core.retry import Clock
from scanner.neutron.common.activity import STUCK_AFTER, Activity
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.common.jobs import OVERDUE, Jobs


class Health:
    """Any thread may ask."""

    def __init__(self, loop: Loop, activity: Activity, jobs: Jobs, clock: Clock) -> None:
        self.passed_at = clock()
        self.is_connected = True  # to RabbitMQ
        self._loop = loop
        self._activity = activity
        self._jobs = jobs
        self._clock = clock
        self._heartbeat_since: float | None = None
        self._heartbeat_answered_at: float | None = None

    @contextlib.contextmanager
    def heartbeat(self) -> Iterator[None]:
        self._heartbeat_since = self._clock()
        try:
            yield
        finally:
            self._heartbeat_since = None
        if not self._loop.failed_report_state:
            self._heartbeat_answered_at = self._clock()

    def stuck(self, counting_calls: bool = True) -> str | None:
        """Say which step, or which call to the server, has taken too long."""
        calls = self._jobs.unanswered() if counting_calls else []
        seconds = self._seconds_hung()
        return self._activity.stuck(calls) or (seconds and f"for {seconds} s between two steps")

    def hung(self) -> str | None:
        """Say where the loop stands still. A server that is away never makes it do so."""
        return self.stuck(counting_calls=False) if self._seconds_hung() else None

    def _seconds_hung(self) -> str | None:
        seconds = self._clock() - self.passed_at
        return f"{seconds:.0f}" if seconds > STUCK_AFTER + self._loop.polling_interval else None

    def server(self) -> dict[str, Any]:
        now, why, is_only_slow = self._clock(), None, False
        last = max(filter(None, (self._heartbeat_answered_at, self._jobs.answered_at)), default=0.0)
        calls = [*self._jobs.unanswered(), ("the heartbeat", self._heartbeat_since or now)]
        # An older call that has no answer was lost, and holds up only its own ports.
        what, since = min((c for c in calls if c[1] > last), key=lambda c: c[1], default=("", now))
        if not self.is_connected:
            why = "the agent has no connection to RabbitMQ"
        elif now - since > OVERDUE:
            advice = "RabbitMQ is connected, so check neutron-server and its database"
            why = f"the server has not answered for {now - since:.0f} s ({what}); {advice}"
            is_only_slow = now - since <= STUCK_AFTER and not self._loop.failed_report_state
        elif self._loop.failed_report_state and last == (self._heartbeat_answered_at or 0.0):
            why = "the server did not take the last heartbeat; the agent's log says why"
        answered_ago = round(now - last, 1) if last else None
        return {"why": why, "answered_ago": answered_ago, "is_only_slow": is_only_slow}
