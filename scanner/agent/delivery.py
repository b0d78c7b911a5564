"""Feeds each sink from the journal, on a thread and at a pace of its own."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from scanner.agent.statefile import Cursor
from scanner.agent.store import Store
from scanner.core.errors import ConfigError
from scanner.core.retry import RetryPolicy
from scanner.core.text import describe, printable
from scanner.notify.event import Event, Sink
from scanner.wakeup import Deadline

LOG = logging.getLogger(__name__)

_BACKOFF = RetryPolicy(max_attempts=7, retry_delay=0.05, cooldown=2.0)
_BACKLOG_POLL = 0.05


class Subscriber(Sink):
    """A callback. One that raises has had its event, and gets the next."""

    def __init__(self, callback: Callable[[Event], object]) -> None:
        if not callable(callback):
            raise TypeError(f"a subscriber must be callable, and {callback!r} is not")
        self._callback = callback
        self.cancelled = False

    def deliver(self, events: Sequence[Event]) -> None:
        for event in events:
            if self.cancelled:
                return
            try:
                self._callback(event)
            except Exception:
                LOG.exception("Subscriber %r raised on event %d", self._callback, event.seq)


class _Follower:
    def __init__(self, sink: Sink, name: str | None, cursor: Cursor) -> None:
        self.sink = sink
        self.name = name  # only a sink with a name keeps its place across restarts
        self.label = printable(name or "subscriber")
        self.cursor = cursor
        self.lost = 0
        self.error: str | None = None
        self.stopping = threading.Event()
        self.thread: threading.Thread | None = None

    @property
    def done(self) -> int:
        """The sink is through with every event up to this one."""
        seq, held = self.cursor
        return held[0] - 1 if held else seq


class Delivery:
    """At least once and in order: a sink's place moves only after it took the events."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._followers: list[_Follower] = []
        self._moved = threading.Condition()

    def add(self, sink: Sink, name: str | None) -> Callable[[], None]:
        """Start feeding `sink`, and return the call that stops it."""
        store = self._store
        with self._moved:
            if name is not None and any(other.name == name for other in self._followers):
                raise ConfigError(f'there is a sink called "{printable(name)}" already')
            cursor = Cursor(store.head)
            if name is not None:
                cursor = min(store.cursors.get(name, cursor), cursor, key=lambda each: each.seq)
                store.save_cursor(name, cursor)
            follower = _Follower(sink, name, cursor)
            self._followers.append(follower)
        follower.thread = threading.Thread(
            target=self._follow, args=(follower,), name="l2-scanner-sink", daemon=True
        )
        follower.thread.start()
        return lambda: self._remove([follower])

    def announce(self) -> None:
        with self._moved:
            self._moved.notify_all()

    def await_events(self, after: int, timeout: float) -> None:
        with self._moved:
            self._moved.wait_for(lambda: self._store.head > after, timeout)

    def slowest(self) -> int:
        with self._moved:
            return min((follower.done for follower in self._followers), default=self._store.head)

    def drain(self, timeout: float | None) -> bool:
        """Wait until every sink has what is committed now."""
        head, caller = self._store.head, threading.current_thread()
        with self._moved:
            return self._moved.wait_for(
                lambda: all(f.done >= head or f.thread is caller for f in self._followers), timeout
            )

    def status(self) -> list[dict[str, Any]]:
        with self._moved:
            head = self._store.head
            return [
                {
                    "name": f.label,
                    "backlog": head - f.cursor.seq + len(f.cursor.held),
                    "lost": f.lost,
                    "error": f.error,
                }
                for f in self._followers
            ]

    def close(self) -> None:
        self._remove(list(self._followers))

    def _remove(self, followers: list[_Follower]) -> None:
        with self._moved:
            self._followers = [other for other in self._followers if other not in followers]
            for follower in followers:
                follower.stopping.set()
            self._moved.notify_all()
        deadline = Deadline(0.5)  # a sink that is stuck is left behind
        for follower in followers:
            if follower.thread and follower.thread is not threading.current_thread():
                follower.thread.join(deadline.left())

    def _follow(self, follower: _Follower) -> None:
        events: list[Event] = []
        given, again = follower.cursor  # `again` was in the sink's queue at the last stop
        failures = 0
        while self._await_work(follower):
            try:
                events = events or self._read(follower, given, again)
                if events:
                    follower.sink.deliver(events)
                    given, events = max(given, events[-1].seq), []
                again = ()
                self._advance(follower, given)
                if failures:
                    LOG.warning("Sink %s takes events again", follower.label)
                failures = 0
            except Exception as error:
                if describe(error) != follower.error:
                    LOG.error("Sink %s is down; events wait: %s", follower.label, describe(error))
                follower.error = describe(error)
                failures += 1
                follower.stopping.wait(_BACKOFF.delay(failures))
        follower.sink.close()

    def _await_work(self, follower: _Follower) -> bool:
        with self._moved:
            self._moved.wait_for(
                lambda: follower.stopping.is_set() or self._store.head > follower.cursor.seq,
                _BACKLOG_POLL if follower.cursor.held else None,
            )
        return not follower.stopping.is_set()

    def _read(self, follower: _Follower, after: int, also: tuple[int, ...]) -> list[Event]:
        events = self._store.read(after, also)
        last = max(after, events[-1].seq) if events else after
        if lost := last - after + len(also) - len(events):
            follower.lost += lost
            LOG.error("Sink %s fell behind the journal and lost %d events", follower.label, lost)
        return events

    def _advance(self, follower: _Follower, given: int) -> None:
        held, follower.error = follower.sink.backlog()
        cursor = Cursor(given, tuple(sorted(held)))
        if cursor != follower.cursor:
            if follower.name is not None and not follower.stopping.is_set():
                self._store.save_cursor(follower.name, cursor)
            with self._moved:
                follower.cursor = cursor
                self._moved.notify_all()
