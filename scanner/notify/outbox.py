"""What still matters to Nova, for each port. No I/O."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Optional

from scanner.core.retry import Clock, RetryLedger, RetryPolicy
from scanner.notify.event import PLUGGED, UNPLUGGED, Event

Key = tuple[Optional[str], Optional[str]]  # server and port

BACKOFF = RetryPolicy(max_attempts=7, retry_delay=0.1, cooldown=5.0)


def key_of(event: Event) -> Key:
    return event.server_id, event.port_id


class Outbox:
    """Holds at most one unplugged and then one plugged for a port.

    A plugged that an unplugged has overtaken is dropped: sent late, it could
    release a wait that is meant for the port's next incarnation.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self.ports: dict[Key, list[Event]] = {}
        self._deferred: RetryLedger[Key] = RetryLedger(BACKOFF, clock)
        self._deferred_at: dict[Key, float] = {}
        self._clock = clock

    def put(self, event: Event) -> None:
        key = key_of(event)
        queued = self.ports.get(key, []) if event.event == PLUGGED else []
        self.ports[key] = [*(old for old in queued if old.event == UNPLUGGED), event]
        self._deferred_at.pop(key, None)  # a new event gets the whole patience

    def batch(self, most_ports: int) -> dict[Key, list[Event]]:
        """Return the first ports that may be sent. They stay until `remove`."""
        ready: dict[Key, list[Event]] = {}
        for key, events in self.ports.items():
            if len(ready) == most_ports:
                break
            if not self._deferred.wait_for(key):
                ready[key] = events
        return ready

    def next_in(self) -> float | None:
        """Return the seconds until a port may be sent; None if there is none."""
        return min(map(self._deferred.wait_for, self.ports), default=None)

    def remove(self, key: Key, events: Iterable[Event]) -> None:
        """Take out `events`, and keep what came for the port meanwhile."""
        done = set(map(id, events))
        self.ports[key] = [event for event in self.ports[key] if id(event) not in done]
        if not self.ports[key]:
            del self.ports[key]
            self._deferred.forget(key)
            self._deferred_at.pop(key, None)

    def send_last(self, key: Key) -> None:
        self.ports[key] = self.ports.pop(key)

    def defer(self, key: Key, why: str) -> float:
        """Back off from one port, and return for how long it has been held up."""
        self._deferred.fail(key, why)
        return self._clock() - self._deferred_at.setdefault(key, self._clock())

    def seqs(self) -> list[int]:
        return [event.seq for events in self.ports.values() for event in events]

    def why_deferred(self) -> str | None:
        return next((failure.error for failure in self._deferred.failures.values()), None)
