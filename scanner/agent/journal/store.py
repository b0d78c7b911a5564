"""The agent's memory: each port's state and the journal, written together."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from scanner.agent.decide import PendingEvent, State
from scanner.agent.journal import statefile
from scanner.agent.journal.lock import StateLock
from scanner.agent.journal.statefile import Cursor
from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable
from scanner.netlink.paths import is_same_file
from scanner.notify.event import Event, timestamp

LOG = logging.getLogger(__name__)

JOURNAL_EVENTS = 100_000
_PAGE = 2000
_RETRY_SECONDS = 1.0


class Store:
    """The loop stages and commits; sinks read what is committed.

    While the file cannot be written, changes pile up here and no sink sees
    them: a `seq` that a crash could hand out twice never leaves the agent.
    """

    def __init__(self, path: Path | None, space: str) -> None:
        self.path = path
        self._file_lock = None if path is None else StateLock(path)
        self._db: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._opened: dict[str, os.stat_result] = {}  # the state file and its log
        self._told_gone = False
        try:
            self.states, self.cursors, self.head, old_space = statefile.load(path)
            if path and not os.access(path if path.exists() else path.parent, os.W_OK):
                raise ScannerError(f"cannot write state file {printable(path)}: no permission")
        except BaseException:
            self.close()
            raise
        self.is_new = old_space is None
        self.damaged: set[int] = set()
        self.error: str | None = None
        self.retry_at: float | None = None
        self._space = space
        self._seq = self.head
        self._events: collections.deque[Event] = collections.deque(maxlen=JOURNAL_EVENTS)
        self._devices: set[str] = set()
        self._meta_unsaved = True
        if old_space != space:
            self.states = {d: statefile.outdated(state) for d, state in self.states.items()}
            self._devices.update(self.states)

    @property
    def unsaved(self) -> int:
        """The number of events that wait for the disk."""
        return self._seq - self.head

    @property
    def gone(self) -> str | None:
        """An error if a file was deleted or replaced; SQLite would write on in silence."""
        for file, opened in self._opened.items():
            if not self._closed and not is_same_file(file, opened):
                return f"state file {printable(file)} was deleted or replaced; restart the agent"
        return None

    @property
    def damage(self) -> str | None:
        return statefile.describe_damage(self.path, self.damaged) if self.damaged else None

    def stage(self, device: str, state: State, events: Iterable[PendingEvent]) -> None:
        if state != self.states.get(device, State()):
            self._devices.add(device)
            if state == State():
                del self.states[device]
            else:
                self.states[device] = state
        for event, reason, port, ifindex in events:
            self._seq += 1
            port_id, server_id = (port.id, port.server_id) if port else (None, None)
            self._events.append(
                Event(self._seq, timestamp(), event, device, ifindex, port_id, reason, server_id)
            )

    def commit(self, keep_after: int | None = None, force: bool = False) -> list[Event]:
        """Write all that is staged in one transaction, and return its events.

        The journal keeps its last `JOURNAL_EVENTS`, but none up to `keep_after`.
        """
        if not (self._devices or self._events or self._meta_unsaved):
            return []
        if self.retry_at is not None and time.monotonic() < self.retry_at and not force:
            return []
        with self._lock:
            try:
                with self._connection() as db:
                    self._write(db, max(self._seq - JOURNAL_EVENTS, keep_after or 0))
            except sqlite3.Error as error:
                self._failed(error)
                return []
            events = list(self._events)
            self._events.clear()
            self._devices = set()
            self._meta_unsaved = False
            self.head = self._seq
        if self.error:
            LOG.warning("State file %s is written again", printable(self.path))
        self.error = self.retry_at = None
        if not self._told_gone and (gone := self.gone):
            self._told_gone = True
            LOG.error("%s", gone)
        return events

    def read(self, after: int, also: Iterable[int] = ()) -> list[Event]:
        """Return the events numbered `also` and a page of those that follow `after`.

        A damaged one is left out, and noted in `damaged`.
        """
        select = statefile.SELECT_EVENTS
        with self._lock:
            db = self._connection()
            rows = [row for seq in also for row in db.execute(f"{select} seq = ?", (seq,))]
            rows += db.execute(f"{select} seq > ? ORDER BY seq LIMIT {_PAGE}", (after,))
        events = {seq: statefile.decode_event(seq, body) for seq, body in rows}
        if damaged := {seq for seq, event in events.items() if event is None} - self.damaged:
            self.damaged = self.damaged | damaged
            LOG.error("%s", statefile.describe_damage(self.path, damaged))
        return [event for event in events.values() if event is not None]

    def save_cursor(self, sink: str, cursor: Cursor | None) -> None:
        """Note how far `sink` has got; None forgets it."""
        with self._lock:
            if cursor is None:
                self.cursors.pop(sink, None)
            else:
                self.cursors[sink] = cursor
            try:
                with self._connection() as db:
                    self._write_cursors(db)
            except sqlite3.Error:
                self._meta_unsaved = True  # it goes with the next commit, which reports errors

    def renew_lock(self) -> None:
        if self._file_lock is not None:
            self._file_lock.renew()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._db is not None:
                self._db.close()
            if self._file_lock is not None:
                self._file_lock.close()
            self._db = self._file_lock = None

    def _connection(self) -> sqlite3.Connection:
        if self._closed:
            raise sqlite3.ProgrammingError("the state file is closed")
        if self._db is None:  # late, so that the agent starts on a full disk too
            self._db = statefile.connect(self.path)
            files = (str(self.path), f"{self.path}-wal") if self.path else ()
            with contextlib.suppress(OSError):
                self._opened = {file: os.stat(file) for file in files}
        return self._db

    def _write(self, db: sqlite3.Connection, drop_up_to: int) -> None:
        if self._meta_unsaved:
            db.execute("REPLACE INTO meta VALUES ('space', ?)", (self._space,))
            self._write_cursors(db)
        for device in self._devices:
            if state := self.states.get(device):
                row = json.dumps(device), statefile.encode_state(state)
                db.execute("REPLACE INTO ports VALUES (?, ?)", row)
            else:
                db.execute("DELETE FROM ports WHERE device = ?", (json.dumps(device),))
        for event in self._events:
            body = vars(event).copy()
            db.execute("INSERT INTO journal VALUES (?, ?)", (body.pop("seq"), json.dumps(body)))
        if self._events:
            db.execute("DELETE FROM journal WHERE seq <= ?", (drop_up_to,))

    def _write_cursors(self, db: sqlite3.Connection) -> None:
        db.execute("DELETE FROM sinks")
        rows = [(json.dumps(name), c.seq, json.dumps(c.held)) for name, c in self.cursors.items()]
        db.executemany("INSERT INTO sinks VALUES (?, ?, ?)", rows)

    def _failed(self, error: sqlite3.Error) -> None:
        message = f"cannot write state file {printable(self.path)}: {describe(error)}"
        if message != self.error:
            LOG.error("%s. Wiring goes on; events wait until it can be written.", message)
        self.error = message
        self.retry_at = time.monotonic() + _RETRY_SECONDS
        if self._db is not None:
            # Rewinding the log lets the next commit use space that it already has.
            with contextlib.suppress(sqlite3.Error):
                self._db.execute("PRAGMA wal_checkpoint(RESTART)")
