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

    def stuck(self) -> str | None:
        seconds = self._clock() - self.passed_at
        is_starved = seconds > STUCK_AFTER + self._loop.polling_interval
        starved = f"for {seconds:.0f} s between two steps" if is_starved else None
        return self._activity.stuck(self._jobs.unanswered()) or starved

    def server(self) -> dict[str, Any]:
        now, why = self._clock(), None
        last = max(filter(None, (self._heartbeat_answered_at, self._jobs.answered_at)), default=0.0)
        calls = [*self._jobs.unanswered(), ("the heartbeat", self._heartbeat_since or now)]
        # An older call that has no answer was lost, and holds up only its own ports.
        what, since = min((c for c in calls if c[1] > last), key=lambda c: c[1], default=("", now))
        if not self.is_connected:
            why = "the agent has no connection to RabbitMQ"
        elif now - since > OVERDUE:
            advice = "RabbitMQ is connected, so check neutron-server and its database"
            why = f"the server has not answered for {now - since:.0f} s ({what}); {advice}"
        elif self._loop.failed_report_state and last == (self._heartbeat_answered_at or 0.0):
            why = "the server did not take the last heartbeat; the agent's log says why"
        return {"why": why, "answered_ago": round(now - last, 1) if last else None}
