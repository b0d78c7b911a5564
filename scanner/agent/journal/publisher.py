"""Makes staged events real: commit them, then tell the waiter and the sinks."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from scanner.agent.journal.delivery import Delivery
from scanner.agent.journal.store import Store
from scanner.core.text import printable
from scanner.notify.event import Event
from scanner.notify.waiter import Waiter

LOG = logging.getLogger(__name__)


class Publisher:
    """The loop's thread commits; any thread may read."""

    def __init__(
        self, store: Store, delivery: Delivery, catch_up: Callable[[float | None], None]
    ) -> None:
        """`catch_up` runs before each registration with the waiter."""
        self._store = store
        self._delivery = delivery
        self._lock = threading.Lock()
        plugged = [(d, s.port and s.port.id) for d, s in store.states.items() if s.plugged]
        self.waiter = Waiter((name for pair in plugged for name in pair if name), catch_up)

    def commit(self, last: bool = False) -> float | None:
        """Return the time at which to try again, if the state file refused."""
        store = self._store
        with self._lock:
            # Without a file, no later reader can want what every sink has had.
            events = store.commit(None if store.path else self._delivery.slowest(), force=last)
            for event in events:
                self.waiter.notify(event)
        if events:
            self._delivery.notify_new_events()
        for event in events:
            LOG.info("%s %s (%s)", printable(event.device), event.event, event.reason)
        return store.retry_at

    def position(self) -> tuple[int, list[str]]:
        """Return the last `seq`, and the devices and port ids that were plugged as of it."""
        with self._lock:
            return self._store.head, sorted(self.waiter.plugged)

    def events_after(self, seq: int, timeout: float) -> list[Event]:
        """Return the next events, waiting up to `timeout` for the first."""
        self._delivery.await_events(seq, timeout)
        return self._store.read(seq)
