"""The state file on disk: its format, and the checks before it is used."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scanner.agent.decide import State
from scanner.agent.port import Port
from scanner.core.errors import ScannerError
from scanner.core.text import describe, listing, printable
from scanner.notify.event import Event

FORMAT_VERSION = 1
APPLICATION_ID = 0x4C325343  # "L2SC"
# As bytes, or one row that is not UTF-8 would fail the whole query.
SELECT_EVENTS = "SELECT seq, CAST(event AS BLOB) FROM journal WHERE"

# Names and bodies are JSON, since a link's name need not be UTF-8.
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE ports (device TEXT PRIMARY KEY, state TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE journal (seq INTEGER PRIMARY KEY, event TEXT NOT NULL);
CREATE TABLE sinks (name TEXT PRIMARY KEY, seq INTEGER NOT NULL, held TEXT NOT NULL) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_STALE = -1  # a stamp that no live device has


class Cursor(NamedTuple):
    seq: int  # the last event that the sink took
    held: tuple[int, ...] = ()  # those of them that were still in its own queue


class Contents(NamedTuple):
    states: dict[str, State]
    cursors: dict[str, Cursor]
    head: int  # the last seq
    space: str | None  # the boot and namespace of the ifindexes; None if never used


def encode_state(state: State) -> str:
    return json.dumps(
        {
            "bound": state.bound,
            "port": state.port and vars(state.port),
            "ifindex": state.ifindex,
            "stale": state.stamp == _STALE,
            "plugged": state.plugged,
            "owed": state.plug_reason,
            "attached": state.attached,
            "wired": state.wired and (state.wired == state.port or vars(state.wired)),
            "failed": state.failed,
        }
    )


def decode_event(seq: int, body: bytes) -> Event | None:
    """Return the event of a row of the journal, or None if the row is damaged."""
    try:
        event = Event(seq, **json.loads(body))
    except (ValueError, TypeError, RecursionError):
        return None
    texts = event.time, event.event, event.device, event.reason
    ids = event.port_id or "", event.server_id or ""
    return event if all(isinstance(text, str) for text in (*texts, *ids)) else None


def describe_damage(path: Path | None, seqs: Iterable[int]) -> str:
    return f"state file {printable(path)} is damaged: no sink can get event {listing(seqs)}"


def outdated(state: State) -> State:
    """Return `state` as it stands after a reboot: whatever exists is a new incarnation."""
    return state._replace(stamp=None if state.stamp is None else _STALE, failed=False)


def _decode_state(text: str) -> State:
    row: dict[str, Any] = json.loads(text)
    binding, wired_binding = row.get("bindings", ({}, {}))  # format 1 may hold them apart
    port = row["port"] and Port(**row["port"], **binding)
    wired = port if row["wired"] is True else row["wired"] and Port(**row["wired"], **wired_binding)
    return State(
        bound=row["bound"],
        port=port,
        # A scanner's first stamps are the bare ifindexes.
        stamp=_STALE if row["stale"] else row["ifindex"],
        ifindex=row["ifindex"],
        plugged=row["plugged"],
        plug_reason=row["owed"],
        attached=row["attached"],
        wired=wired,
        failed=row["failed"],
    )


def load(path: Path | None) -> Contents:
    """Read the whole state without writing to it; refuse a file that is not ours to use."""
    with _reading(path) as db:
        return _read(db, path)


def damaged_events(path: Path) -> list[int]:
    """Check the file as `load` does, and return the damaged events that a sink has yet to get."""
    with _reading(path) as db:
        places = [min((c.seq + 1, *c.held)) for c in _read(db, path).cursors.values()]
        rows = db.execute(f"{SELECT_EVENTS} seq >= ?", (min(places),)) if places else ()
        return [seq for seq, body in rows if decode_event(seq, body) is None]


@contextlib.contextmanager
def _reading(path: Path | None) -> Iterator[sqlite3.Connection]:
    try:
        uri = ":memory:"
        if path is not None and path.exists() and path.stat().st_size:
            # Without a log there is nothing to share, and "immutable" needs no free space.
            uri = f"{path.as_uri()}?{'mode=ro' if os.path.exists(f'{path}-wal') else 'immutable=1'}"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            yield db
    except (OSError, sqlite3.Error, ValueError, KeyError, TypeError) as error:
        why = describe(error)
        if isinstance(error, OSError) or "unable to open" in why or "disk I/O" in why:
            raise ScannerError(f"cannot read state file {printable(path)}: {why}") from None
        raise _refusal(path, f"is damaged ({why})") from None


def _read(db: sqlite3.Connection, path: Path | None) -> Contents:
    def one(query: str) -> Any:
        return db.execute(query).fetchone()[0]

    if not one("SELECT count(*) FROM sqlite_master") and not one("PRAGMA user_version"):
        return Contents({}, {}, 0, None)  # new, or killed before its first transaction
    if one("PRAGMA application_id") != APPLICATION_ID:
        raise _refusal(path, "is another program's database")
    if (version := one("PRAGMA user_version")) > FORMAT_VERSION:
        raise _refusal(path, f"has the newer format {version}; this release reads {FORMAT_VERSION}")
    if version != FORMAT_VERSION:
        raise ValueError(f"unknown format {version}")
    if (verdict := one("PRAGMA quick_check(1)")) != "ok":
        raise ValueError(verdict)
    meta = dict(db.execute("SELECT key, value FROM meta"))
    sinks = db.execute("SELECT name, seq, held FROM sinks")
    return Contents(
        {json.loads(d): _decode_state(s) for d, s in db.execute("SELECT device, state FROM ports")},
        {json.loads(name): Cursor(int(seq), tuple(json.loads(held))) for name, seq, held in sinks},
        one("SELECT coalesce(max(seq), 0) FROM journal"),
        meta.get("space"),
    )


def connect(path: Path | None) -> sqlite3.Connection:
    """Open a file that `load` accepted for writing; None is a database in memory."""
    db = sqlite3.connect(path or ":memory:", timeout=0.05, check_same_thread=False)
    try:
        db.execute("PRAGMA journal_mode = WAL")
        # Or a power cut would let a `seq` be used again, and a sink drop that event as seen.
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA journal_size_limit = 4194304")
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            db.executescript(_SCHEMA)
    except sqlite3.Error:
        db.close()
        raise
    return db


def _refusal(path: Path | None, problem: str) -> ScannerError:
    return ScannerError(
        f"state file {printable(path)} {problem}. It is left as it is; "
        "to start afresh, move it and any -wal file beside it away"
    )
