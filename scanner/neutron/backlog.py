"""What is still to do for each device, and what to take next. No I/O."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Collection, Mapping
from typing import Any

from scanner.core.retry import Clock, Failure, RetryLedger, RetryPolicy

# A small first batch plugs the first ports soon; larger ones share the firewall's work.
FIRST_BATCH, LARGEST_BATCH = 8, 64
# In a rebuild or a hard reboot a tap is away for up to 5 s, and must come back to its filters.
KEEP_FILTERS = 6.0
# A port that the server refuses looks like an outage of the server, and only an
# attempt shows that one is over. So such a port never waits longer than this.
LONGEST_SERVER_WAIT = 5.0
_MOST_FRESH_IN_A_ROW = 4  # batches, so that a device that comes and goes starves nobody


class Todo(enum.Flag):
    """The steps that a device still needs."""

    NOTHING = 0
    REPORT_DOWN = enum.auto()  # its link went, or was re-created
    ADD = enum.auto()  # make its filters, wire it, report its status
    UPDATE = enum.auto()  # refresh its filters, wire it, report its status
    REFILTER = enum.auto()  # only refresh its filters
    REMOVE_FILTERS = enum.auto()  # and its anti-spoofing, once it has stayed away


class _Priority(enum.IntEnum):
    """Seconds added to the time that work came. Whatever has waited that much longer goes first."""

    GONE = 0
    NEW = 1
    UPDATED = 300  # and a retry
    ROUTINE = 600  # a sync, and the retry of a parked device


Batch = dict[Any, Todo]  # the most urgent device first


@dataclasses.dataclass
class _Work:
    todo: Todo
    place: float  # in the queue: the lowest goes first
    fresh: bool = False  # it came after the last batch of its kind was taken
    not_before: float = 0.0
    is_gone: bool = False
    keep_filters_until: float = 0.0
    batch_limit: int = LARGEST_BATCH  # halved each time that a call for its whole batch fails

    @property
    def kind(self) -> tuple[bool, bool, int]:
        """Only work of one kind shares a batch."""
        return self.fresh, self.is_gone, self.batch_limit


class Backlog:
    """A step stays here until it has worked.

    Fresh work goes in the next batch, however much else is waiting. What does
    not fit in that batch joins the queue, in the order of `_Priority`.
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
            work = self._start_again(device, Todo.REPORT_DOWN | Todo.REMOVE_FILTERS, _Priority.GONE)
            work.is_gone, work.keep_filters_until = True, self._clock() + KEEP_FILTERS
        for device in scan["added"]:
            if device in self._work and self._work[device].is_gone:
                # It is back. Updates to its port were dropped while it was away.
                unreported = self._work[device].todo & Todo.REPORT_DOWN
                self._start_again(device, unreported | Todo.ADD | Todo.UPDATE, _Priority.NEW)
            elif known is None or device in known:
                self._add(device, Todo.ADD, _Priority.ROUTINE)
            else:
                self._add(device, Todo.ADD, _Priority.NEW)
        for device in scan["updated"]:
            self.add_update(device)
        for device in getattr(scan, "replugged", ()):
            todo = self._work[device].todo if device in self._work else Todo.UPDATE
            self._start_again(device, todo | Todo.REPORT_DOWN, _Priority.GONE)

    def add_update(self, device: Any, todo: Todo = Todo.UPDATE) -> None:
        """Add an update. It may be a failing device's cure, so that one is tried at once."""
        if device not in self._work or not self._work[device].is_gone:
            self._add(device, todo, _Priority.UPDATED).not_before = 0.0

    def seconds_to_next(self) -> float | None:
        """Return the seconds until there is a batch to take or a pause ends; None if never."""
        times = [*map(self._ready_at, self._work.values())]
        if self.paused:
            times.append(self._paused_until)
        return max(0.0, min(times) - self._clock()) if times else None

    def take(self) -> Batch:
        """Return the next batch, which is empty if no device is ready."""
        now = self._clock()
        ready = [(d, work) for d, work in self._work.items() if self._ready_at(work) <= now]
        if not ready:
            return {}
        fresh_first = self._fresh_in_a_row < _MOST_FRESH_IN_A_ROW
        ready.sort(key=lambda item: (item[1].fresh != fresh_first, item[1].place))
        first = ready[0][1]
        alike = [(device, work) for device, work in ready if work.kind == first.kind]
        size = min(FIRST_BATCH if first.fresh else self._next_size, first.batch_limit)
        self._fresh_in_a_row = self._fresh_in_a_row + 1 if first.fresh else 0
        if len(alike) > size:
            self._next_size = min(max(4 * size, FIRST_BATCH), LARGEST_BATCH)
        else:
            self._next_size = FIRST_BATCH
        for _, work in alike:
            work.fresh = False
        return {device: self._due(work, now) for device, work in alike[:size]}

    def done(self, device: Any, steps: Todo) -> None:
        """Note that `steps` have worked."""
        work = self._work[device]
        work.todo &= ~steps
        if not work.todo:
            del self._work[device]
            self.ledger.forget(device)
        elif work.todo == Todo.REMOVE_FILTERS and Todo.REPORT_DOWN in steps:
            work.place = work.keep_filters_until + _Priority.UPDATED
            self.ledger.forget(device)

    def postpone(self, device: Any, seconds: float) -> None:
        self._work[device].not_before = self._clock() + seconds

    def split(self, devices: Collection[Any]) -> None:
        """Take `devices` in halves from now on, to find the one that fails."""
        for device in devices:
            self._work[device].batch_limit = max(1, len(devices) // 2)
            self._work[device].fresh = False

    def fail(self, device: Any, cause: str, by_server: bool) -> Failure:
        """Count a failed attempt, and return it with the time of the next one."""
        self.ledger.fail(device, cause)
        failure = self.ledger.failures[device]
        work = self._work[device]
        work.not_before = failure.retry_at
        if by_server:
            work.not_before = min(work.not_before, self._clock() + LONGEST_SERVER_WAIT)
        work.place = work.not_before + (_Priority.ROUTINE if failure.parked else _Priority.UPDATED)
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

    def _add(self, device: Any, todo: Todo, priority: _Priority) -> _Work:
        place = self._clock() + priority
        work = self._work.setdefault(device, _Work(todo, place))
        work.todo |= todo
        work.place = min(work.place, place)
        work.fresh |= priority is not _Priority.ROUTINE
        return work

    def _start_again(self, device: Any, todo: Todo, priority: _Priority) -> _Work:
        """The device came or went, so its past failures say nothing any more."""
        self._work.pop(device, None)
        self.ledger.forget(device)
        return self._add(device, todo, priority)

    def _ready_at(self, work: _Work) -> float:
        at = work.not_before if work.fresh else max(work.not_before, self._paused_until)
        return max(at, work.keep_filters_until) if work.todo == Todo.REMOVE_FILTERS else at

    @staticmethod
    def _due(work: _Work, now: float) -> Todo:
        return work.todo & ~Todo.REMOVE_FILTERS if now < work.keep_filters_until else work.todo
