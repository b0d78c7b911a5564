"""What is still to do for each device, and what to take next. No I/O."""

from __future__ import annotations

import dataclasses
import enum
import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

from scanner.core.retry import Clock, Failure, RetryLedger, RetryPolicy

# A small first batch plugs the first ports soon; larger ones share the loop's own work.
FIRST_BATCH, LARGE_BATCH = 8, 64
# Each batch costs a pass over the whole queue, so behind this many they grow without limit.
_LONG_QUEUE = 256
# In a rebuild or a hard reboot a tap is away for up to 5 s, and must come back to its filters.
KEEP_FILTERS = 6.0
# A port that the server refuses looks like an outage of the server, and only an
# attempt shows that one is over. So such a port never waits longer than this.
LONGEST_SERVER_WAIT = 5.0
_MOST_DOWN_ATTEMPTS = 2  # for a re-created device, whose wiring waits for that report
_MOST_FRESH_IN_A_ROW = 4  # batches, so that a device that comes and goes starves nobody


class Todo(enum.Flag):
    """The steps that a device still needs."""

    NOTHING = 0
    REPORT_DOWN = enum.auto()  # its link went, or was re-created
    FILTER = enum.auto()  # make its filters if it has ADD too, or else refresh them
    ADD = enum.auto()  # wire it as a new device, and report its status
    UPDATE = enum.auto()  # wire it again, and report its status
    REMOVE_FILTERS = enum.auto()  # and its anti-spoofing, once it has stayed away


class _Handicap(enum.IntEnum):
    """Seconds added to the time at which work came, to give its place in the queue.

    So each kind goes before the next, unless that one has waited for minutes.
    """

    REPORT_DOWN = 0
    NEW_DEVICE = 1
    UPDATE = 300
    RETRY = 450
    ROUTINE = 600  # a sync, or the retry of a parked device


Batch = dict[Any, Todo]  # the most urgent device first


@dataclasses.dataclass
class _Work:
    device: Any
    todo: Todo
    place: float  # in the queue: the lowest goes first
    fresh: bool = False  # it has just come, and may skip the queue once
    not_before: float = 0.0
    is_gone: bool = False
    keep_filters_until: float = 0.0
    may_filter_early: bool = True
    batch_limit: int = sys.maxsize  # halved each time that a call for its whole batch fails

    @property
    def kind(self) -> tuple[bool, bool, int]:
        """Only work of one kind shares a batch."""
        return self.fresh, self.is_gone, self.batch_limit


class Backlog:
    """A step stays here until it has worked.

    Fresh work goes in the next batch, however much else is waiting. If there is
    more of it than fits, the rest stops being fresh and joins the queue.
    """

    def __init__(self, policy: RetryPolicy, clock: Clock = time.monotonic) -> None:
        self.ledger: RetryLedger[Any] = RetryLedger(policy, clock)
        self._clock = clock
        self._work: dict[Any, _Work] = {}
        self._next_size = FIRST_BATCH
        self._fresh_in_a_row = 0
        self._paused_until = 0.0

    def add_scan(self, scan: Mapping[str, Any], known: Collection[Any] | None) -> None:
        """Take in a scan. `known` holds the previous scan's devices, and is None for the first."""
        for device in scan["removed"]:
            work = self._start_again(
                device, Todo.REPORT_DOWN | Todo.REMOVE_FILTERS, _Handicap.REPORT_DOWN
            )
            work.is_gone, work.keep_filters_until = True, self._clock() + KEEP_FILTERS
        for device in scan["added"]:
            if device in self._work and self._work[device].is_gone:
                # It is back. Its port may have changed meanwhile, and only for an updated
                # device does the firewall drop the connections that are no longer allowed.
                unreported = self._work[device].todo & Todo.REPORT_DOWN
                todo = unreported | Todo.FILTER | Todo.ADD | Todo.UPDATE
                self._start_again(device, todo, _Handicap.NEW_DEVICE)
            else:
                is_sync = known is None or device in known
                handicap = _Handicap.ROUTINE if is_sync else _Handicap.NEW_DEVICE
                self._add(device, Todo.FILTER | Todo.ADD, handicap)
        for device in scan["updated"]:
            self.add_update(device)
        for device in getattr(scan, "replugged", ()):
            self.add_update(device)
            todo = self._work[device].todo | Todo.REPORT_DOWN
            self._start_again(device, todo, _Handicap.REPORT_DOWN)

    def add_update(self, device: Any, todo: Todo = Todo.FILTER | Todo.UPDATE) -> None:
        """Add an update. It may be a failing device's cure, so that one is tried at once."""
        if device not in self._work or not self._work[device].is_gone:
            self._add(device, todo, _Handicap.UPDATE).not_before = 0.0

    def seconds_to_next(self) -> float | None:
        """Return the seconds until there is a batch to take or a pause ends; None if never."""
        times = [*map(self._ready_at, self._work.values())]
        if self.paused:
            times.append(self._paused_until)
        return max(0.0, min(times) - self._clock()) if times else None

    def take(self) -> Batch:
        """Return the next batch, which is empty if no device is ready."""
        now = self._clock()
        ready = [work for work in self._work.values() if self._ready_at(work) <= now]
        fresh, queued = [w for w in ready if w.fresh], [w for w in ready if not w.fresh]
        if not ready:
            return {}
        is_queues_turn = queued and (not fresh or self._fresh_in_a_row >= _MOST_FRESH_IN_A_ROW)
        line = sorted(queued if is_queues_turn else fresh, key=lambda work: work.place)
        kind = line[0].kind
        alike = [work for work in line if work.kind == kind]
        size = min(FIRST_BATCH if fresh else self._next_size, line[0].batch_limit)
        self._fresh_in_a_row = self._fresh_in_a_row + 1 if queued and not is_queues_turn else 0
        if len(alike) > size:
            largest = LARGE_BATCH if len(alike) <= _LONG_QUEUE else len(alike)
            self._next_size = min(max(4 * size, FIRST_BATCH), largest)
        else:
            self._next_size = FIRST_BATCH
        for work in alike:
            work.fresh = False
        return {work.device: self._due(work, now) for work in alike[:size]}

    def take_filters(self) -> Batch:
        """Return, once, the devices in the queue that still lack their filters.

        Filters are quick to set for many devices at once, and must not wait for others' wiring.
        """
        waiting = {
            device: work
            for device, work in self._work.items()
            if Todo.FILTER in work.todo and work.may_filter_early and not work.fresh
        }
        if self.paused or len(waiting) <= FIRST_BATCH:  # the next batch will do it
            return {}
        for work in waiting.values():
            work.may_filter_early = False
        return {device: work.todo for device, work in waiting.items()}

    def has_untried_work(self) -> bool:
        return any(
            not work.is_gone and device not in self.ledger.failures
            for device, work in self._work.items()
        )

    def done(self, device: Any, steps: Todo) -> None:
        """Note that `steps` have worked."""
        if (work := self._work.get(device)) is None:
            return
        work.todo &= ~steps
        if not work.todo:
            del self._work[device]
            self.ledger.forget(device)
        elif work.todo == Todo.REMOVE_FILTERS and Todo.REPORT_DOWN in steps:
            work.place = work.keep_filters_until + _Handicap.UPDATE
            self.ledger.forget(device)

    def postpone(self, device: Any, seconds: float) -> None:
        self._work[device].not_before = self._clock() + seconds

    def split(self, devices: Collection[Any]) -> None:
        """Take `devices` in halves from now on, to find the one that fails."""
        for device in devices:
            work = self._work[device]
            work.batch_limit = max(1, len(devices) // 2)
            work.fresh = work.may_filter_early = False

    def fail(self, device: Any, cause: str, by_server: bool) -> Failure:
        """Count a failed attempt, and return it with the time of the next one."""
        self.ledger.fail(device, cause)
        failure = self.ledger.failures[device]
        work = self._work[device]
        work.not_before = failure.retry_at
        if by_server:
            work.not_before = min(work.not_before, self._clock() + LONGEST_SERVER_WAIT)
        work.place = work.not_before + (_Handicap.ROUTINE if failure.parked else _Handicap.RETRY)
        work.may_filter_early = False
        if not work.is_gone and failure.attempts >= _MOST_DOWN_ATTEMPTS:
            work.todo &= ~Todo.REPORT_DOWN
        return failure._replace(retry_at=work.not_before)

    def retry_all_now(self) -> None:
        for work in self._work.values():
            work.not_before = 0.0

    def pause(self, seconds: float) -> None:
        """Hold back all but fresh work, while the server or the firewall is out."""
        self._paused_until = self._clock() + seconds
        self._next_size = FIRST_BATCH

    @property
    def paused(self) -> bool:
        return self._clock() < self._paused_until

    def _add(self, device: Any, todo: Todo, handicap: _Handicap) -> _Work:
        place = self._clock() + handicap
        work = self._work.setdefault(device, _Work(device, todo, place))
        work.todo |= todo
        work.may_filter_early |= device not in self.ledger.failures
        work.place = min(work.place, place)
        work.fresh |= handicap is not _Handicap.ROUTINE
        return work

    def _start_again(self, device: Any, todo: Todo, handicap: _Handicap) -> _Work:
        """The device came or went, so its past failures say nothing any more."""
        self._work.pop(device, None)
        self.ledger.forget(device)
        return self._add(device, todo, handicap)

    def _ready_at(self, work: _Work) -> float:
        at = work.not_before if work.fresh else max(work.not_before, self._paused_until)
        return max(at, work.keep_filters_until) if work.todo == Todo.REMOVE_FILTERS else at

    @staticmethod
    def _due(work: _Work, now: float) -> Todo:
        return work.todo & ~Todo.REMOVE_FILTERS if now < work.keep_filters_until else work.todo
