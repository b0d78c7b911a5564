"""Feeds each sink from the journal, on a thread and at a pace of its own."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from scanner.agent.journal.statefile import Cursor
from scanner.agent.journal.store import Store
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
            except BaseException:  # sys.exit() too, which would end only this thread, in silence
                LOG.exception("Subscriber %r raised on event %d", self._callback, event.seq)


class _Feed:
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
        self._feeds: list[_Feed] = []
        self._progress = threading.Condition()

    def add(self, sink: Sink, name: str | None) -> Callable[[], None]:
        """Start feeding `sink`, and return the call that stops it."""
        store = self._store
        with self._progress:
            if name is not None and any(other.name == name for other in self._feeds):
                raise ConfigError(f'there is a sink called "{printable(name)}" already')
            cursor = Cursor(store.head)
            if name is not None:
                cursor = min(store.cursors.get(name, cursor), cursor, key=lambda each: each.seq)
                store.save_cursor(name, cursor)
            feed = _Feed(sink, name, cursor)
            self._feeds.append(feed)
        feed.thread = threading.Thread(
            target=self._follow, args=(feed,), name="l2-scanner-sink", daemon=True
        )
        feed.thread.start()
        return lambda: self._remove([feed])

    def notify_new_events(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def await_events(self, after: int, timeout: float) -> None:
        with self._progress:
            self._progress.wait_for(lambda: self._store.head > after, timeout)

    def slowest(self) -> int:
        with self._progress:
            return min((feed.done for feed in self._feeds), default=self._store.head)

    def drain(self, timeout: float | None) -> bool:
        """Wait until every sink has what is committed now."""
        head, caller = self._store.head, threading.current_thread()
        with self._progress:
            return self._progress.wait_for(
                lambda: all(f.done >= head or f.thread is caller for f in self._feeds), timeout
            )

    def status(self) -> list[dict[str, Any]]:
        with self._progress:
            head = self._store.head
            return [
                {
                    "name": f.label,
                    "backlog": head - f.cursor.seq + len(f.cursor.held),
                    "lost": f.lost,
                    "error": f.error,
                }
                for f in self._feeds
            ]

    def close(self) -> None:
        self._remove(list(self._feeds))

    def _remove(self, feeds: list[_Feed]) -> None:
        with self._progress:
            self._feeds = [other for other in self._feeds if other not in feeds]
            for feed in feeds:
                feed.stopping.set()
            self._progress.notify_all()
        deadline = Deadline(0.5)  # a sink that is stuck is left behind
        for feed in feeds:
            if feed.thread and feed.thread is not threading.current_thread():
                feed.thread.join(deadline.left())

    def _follow(self, feed: _Feed) -> None:
        events: list[Event] = []
        given, again = feed.cursor  # `again` was in the sink's queue at the last stop
        failures = 0
        while self._await_work(feed):
            try:
                events = events or self._read(feed, given, again)
                if events:
                    feed.sink.deliver(events)
                    given, events = max(given, events[-1].seq), []
                while given + 1 in self._store.damaged:
                    given, feed.lost = given + 1, feed.lost + 1
                again = ()
                self._advance(feed, given)
                if failures:
                    LOG.warning("Sink %s takes events again", feed.label)
                failures = 0
            except BaseException as error:
                if describe(error) != feed.error:
                    LOG.error("Sink %s is down; events wait: %s", feed.label, describe(error))
                feed.error = describe(error)
                failures += 1
                feed.stopping.wait(_BACKOFF.delay(failures))
        feed.sink.close()

    def _await_work(self, feed: _Feed) -> bool:
        with self._progress:
            self._progress.wait_for(
                lambda: feed.stopping.is_set() or self._store.head > feed.cursor.seq,
                _BACKLOG_POLL if feed.cursor.held else None,
            )
        return not feed.stopping.is_set()

    def _read(self, feed: _Feed, after: int, also: tuple[int, ...]) -> list[Event]:
        events = self._store.read(after, also)
        last = max(after, events[-1].seq) if events else after
        if lost := last - after + len(also) - len(events):
            feed.lost += lost
            if lost > sum(after < seq <= last or seq in also for seq in self._store.damaged):
                LOG.error("Sink %s fell behind the journal and lost %d events", feed.label, lost)
        return events

    def _advance(self, feed: _Feed, given: int) -> None:
        held, feed.error = feed.sink.backlog()
        cursor = Cursor(given, tuple(sorted(held)))
        if cursor != feed.cursor:
            if feed.name is not None and not feed.stopping.is_set():
                self._store.save_cursor(feed.name, cursor)
            with self._progress:
                feed.cursor = cursor
                self._progress.notify_all()
