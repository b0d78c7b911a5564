"""What is still to do for each device, and what goes next. The only record of it. No I/O."""

from __future__ import annotations

import collections
import dataclasses
import enum
import heapq
import itertools
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from scanner.core.retry import Clock, Failure, RetryLedger, RetryPolicy

FEW = 8  # of the devices that come together, this many go ahead of all queues
# In a rebuild or a hard reboot a tap is away for up to 5 s, and must come back to its filters.
KEEP_FILTERS = 6.0
# A port that the server refuses looks like an outage of the server, and only an
# attempt shows that one is over. So such a port never waits longer than this.
LONGEST_SERVER_WAIT = 5.0
_MOST_DOWN_ATTEMPTS = 2  # for a re-created device, whose wiring waits for that report


class Step(enum.IntEnum):
    """A device takes one step at a time, and of those that it needs, the first in this list.

    FETCH adds the three before FILTER, so a device ends one round before it begins the next.
    """

    DOWN = enum.auto()  # report that its link went, or was re-created
    UNFILTER = enum.auto()  # take its filters and anti-spoofing away, once it has stayed gone
    PROTECT = enum.auto()  # set its anti-spoofing
    WIRE = enum.auto()
    REPORT = enum.auto()  # its status, and then tell the extensions
    FILTER = enum.auto()  # ask for its security groups, and apply them
    FETCH = enum.auto()  # its details


_TURNS = {
    Step.DOWN: "to be reported down",
    Step.UNFILTER: "to lose its filters",
    Step.PROTECT: "to get its anti-spoofing",
    Step.WIRE: "to be wired",
    Step.REPORT: "to be reported",
    Step.FILTER: "to get its filters",
    Step.FETCH: "to be fetched",
}
_WAITS_FOR = {
    Step.DOWN: "the server to take its down report",
    Step.UNFILTER: "iptables and ebtables",
    Step.PROTECT: "ebtables",
    Step.WIRE: "its wiring",
    Step.REPORT: "the server to take its report",
    Step.FILTER: "the server to send its security groups",
    Step.FETCH: "the server to send its details",
}
SET_UP = Step.FILTER, Step.FETCH
AFTER_FETCH = Step.PROTECT, Step.WIRE, Step.REPORT


class _Handicap(enum.IntEnum):
    """Seconds added to the time at which work came, to give its place in the queue.

    So each kind goes before the next, unless that one has waited for minutes.
    """

    NONE = 0
    FILTERS = 50  # they are set for all devices at once, and must not wait for others' wiring
    LINK_CHANGES = 100
    UPDATES = 300
    RETRY = 450
    ROUTINE = 600  # a sync, or the retry of a parked device


@dataclasses.dataclass(eq=False)
class Work:
    """One device's. Only the backlog changes it."""

    device: Any
    since: float
    number: int  # keeps the order of work that came together
    todo: set[Step] = dataclasses.field(default_factory=set)
    running: Step | None = None
    is_stale: bool = False  # its link came or went after the running step began
    is_new: bool = False  # "added", to Neutron
    is_back: bool = False  # it may have an earlier link's rules
    is_gone: bool = False
    has_appeared: bool = False  # at `since`, and was not just found by a sync
    is_urgent: bool = False  # neither a pause nor the firewall's rest holds it back
    place: float = float("inf")  # in the queue: the lowest goes first
    not_before: float = 0.0
    unfilter_at: float = 0.0
    batch_limits: dict[Any, int] = dataclasses.field(default_factory=dict)  # by failed step
    ticket: int = -1  # of its one valid entry in a queue or among the timers


class Waiting(NamedTuple):
    what: str  # it waits for
    seconds: float
    failure: Failure | None
    retry_in: float


class Kind(NamedTuple):
    """Only work of one kind shares a batch."""

    step: Step
    is_urgent: bool
    is_gone: bool
    batch_limit: int


_Entry = tuple[float, int, int, Work]  # place or time, number, ticket


class Backlog:
    """A step stays here until it has worked. One that is added while it runs is run again."""

    def __init__(self, policy: RetryPolicy, clock: Clock = time.monotonic) -> None:
        self.ledger: RetryLedger[Any] = RetryLedger(policy, clock)
        self._clock = clock
        self._work: dict[Any, Work] = {}
        self._queues: dict[Kind, list[_Entry]] = collections.defaultdict(list)
        self._timers: list[_Entry] = []
        self._numbers = itertools.count()
        self._paused_until = 0.0

    def __contains__(self, device: Any) -> bool:
        return device in self._work

    def __iter__(self) -> Iterator[Any]:
        return iter(self._work.copy())

    def add_scan(self, scan: Mapping[str, Any], known: Collection[Any] | None) -> None:
        """Take in a scan. `known` holds the previous scan's devices, and is None for the first."""
        replugged: set[Any] = getattr(scan, "replugged", set())
        came = set() if known is None else set(scan["added"]).difference(known)
        for count, device in enumerate([*scan["removed"], *replugged, *came]):
            work = self._start_again(device, is_gone=device in scan["removed"])
            work.is_urgent = count < FEW
            work.is_new |= device in came
            work.is_back |= device in replugged
            steps = [Step.UNFILTER] if work.is_gone else [*SET_UP]
            steps += [Step.DOWN] * (device not in came)
            self._add(work, steps, _Handicap.NONE if work.is_urgent else _Handicap.LINK_CHANGES)
        for device in set(scan["added"]) - came:
            self._get(device).is_new = True
            self._add(self._work[device], SET_UP, _Handicap.ROUTINE)
        self.add_updates(set(scan["updated"]) - replugged)

    def add_updates(self, devices: Iterable[Any], steps: Collection[Step] = SET_UP) -> None:
        """An update may be a failing device's cure, so that one is tried at once."""
        for count, work in enumerate(map(self._get, devices)):
            if not work.is_gone:
                work.not_before = 0.0
                self._add(work, steps, _Handicap.NONE if count < FEW else _Handicap.UPDATES)

    def add_removal(self, device: Any) -> None:
        """Report a device that is gone as down once more."""
        work = self._get(device)
        work.is_gone = True
        self._add(work, [Step.DOWN], _Handicap.NONE)

    def take(self, size_of: Callable[[Kind], int]) -> tuple[Step, list[Work]] | None:
        """Return the next batch. `size_of` gives its most devices, or 0 if it must wait."""
        while self._timers and self._timers[0][0] <= self._clock():
            _, _, ticket, work = heapq.heappop(self._timers)
            if ticket == work.ticket:
                self._schedule(work)
        heads = sorted((queue[0], kind) for kind, queue in self._queues.items() if _trim(queue))
        if self.paused:
            heads = [(head, kind) for head, kind in heads if kind.is_urgent]
        for position, (_, kind) in enumerate(heads):
            if kind.step is Step.UNFILTER and position:
                continue  # it costs the same for one device as for many, so let them gather
            queue, size = self._queues[kind], min(size_of(kind), kind.batch_limit)
            batch: list[Work] = []
            while len(batch) < size and _trim(queue):
                work = heapq.heappop(queue)[-1]
                work.todo.remove(kind.step)
                work.running, work.is_stale = kind.step, False
                batch.append(work)
            if batch:
                return kind.step, batch
        return None

    def follow_with(self, work: Work, steps: Iterable[Step]) -> None:
        """Add what the running step has shown to be needed."""
        work.todo.update(steps)

    def end_round(self, work: Work) -> None:
        """Note that a device is set up, so that what follows is only an update."""
        if not work.is_stale:
            work.is_new = work.is_back = work.has_appeared = work.is_urgent = False
            work.since = self._clock()

    def done(self, work: Work, *needless: Step) -> None:
        """End the running step, if it has not been ended yet."""
        if work.running is not None:
            if not work.is_stale:
                work.todo.difference_update(needless)
            work.running = None
            self._schedule(work)

    def postpone(self, work: Work, until: float) -> None:
        """End the running step, to run it again."""
        step, work.running = work.running, None
        if step is not None and (step is Step.DOWN or not work.is_stale):
            work.todo.add(step)
            work.not_before = until
            if step is Step.UNFILTER:
                work.unfilter_at = until
        self._schedule(work)

    def split(self, batch: list[Work]) -> None:
        """Take the devices of a failed batch in halves from now on, to find the one that fails."""
        for work in batch:
            work.batch_limits[work.running] = len(batch) // 2
            self.postpone(work, 0.0)

    def fail(self, work: Work, cause: str, by_server: bool) -> Failure:
        """Count a failed attempt, and return it with the time of the next one."""
        self.ledger.fail(work.device, cause)
        failure = self.ledger.failures[work.device]
        if by_server:
            latest = self._clock() + LONGEST_SERVER_WAIT
            failure = failure._replace(retry_at=min(failure.retry_at, latest))
        work.place = failure.retry_at + (_Handicap.ROUTINE if failure.parked else _Handicap.RETRY)
        work.is_urgent, work.batch_limits[work.running] = False, 1
        if work.running is Step.DOWN and not work.is_gone:
            if failure.attempts >= _MOST_DOWN_ATTEMPTS:
                work.running = None
        else:
            self._fetch_again(work)
        self.postpone(work, failure.retry_at)
        return failure

    def pause(self, batch: list[Work], seconds: float) -> None:
        """Hold back `batch` and all but urgent work, while the server or the firewall is out."""
        self._paused_until = self._clock() + seconds
        for work in batch:
            work.is_urgent = False
            self._fetch_again(work)
            self.postpone(work, 0.0)

    @property
    def paused(self) -> bool:
        return self._clock() < self._paused_until

    def retry_all_now(self) -> None:
        for work in list(self._work.values()):
            work.not_before = 0.0
            self._schedule(work)

    def due_times(self) -> list[float]:
        """Return the times at which `take` may have more to give. Some may be past."""
        return [self._paused_until, *(at for at, *_ in self._timers[:1])]

    def waiting(self) -> dict[Any, Waiting]:
        """Leave out the devices that only keep their filters. Any thread."""
        now, found = self._clock(), {}
        for device, work in self._work.copy().items():
            step, failure = (
                work.running or min(work.todo.copy(), default=None),
                self.ledger.failures.get(device),
            )
            if step and (step is not Step.UNFILTER or work.running or failure):
                what = _WAITS_FOR[step] if work.running else f"its turn {_TURNS[step]}"
                found[device] = Waiting(
                    what, now - work.since, failure, self.ledger.wait_for(device)
                )
        return found

    def has_untried_work(self) -> bool:
        return any(
            not work.is_gone and device not in self.ledger.failures
            for device, work in self._work.items()
        )

    def _get(self, device: Any) -> Work:
        if device not in self._work:
            self._work[device] = Work(device, self._clock(), next(self._numbers))
        return self._work[device]

    def _start_again(self, device: Any, is_gone: bool) -> Work:
        """The device came or went, so its past failures say nothing any more."""
        work, now = self._get(device), self._clock()
        self.ledger.forget(device)
        work.todo &= {Step.DOWN}
        work.is_back, work.is_gone, work.has_appeared = work.is_gone, is_gone, not is_gone
        work.since, work.place, work.unfilter_at = now, float("inf"), now + KEEP_FILTERS
        work.is_stale, work.not_before, work.batch_limits = True, 0.0, {}
        return work

    def _add(self, work: Work, steps: Iterable[Step], handicap: _Handicap) -> None:
        work.todo.update(steps)
        work.place = min(work.place, self._clock() + handicap)
        self._schedule(work)

    @staticmethod
    def _fetch_again(work: Work) -> None:
        """Old details are not tried again: the port may have changed, or been mended."""
        if work.running in AFTER_FETCH and not work.is_stale:
            work.todo.difference_update(AFTER_FETCH)
            work.running = Step.FETCH

    def _schedule(self, work: Work) -> None:
        """Put `work` in the queue of its next step, or among the timers, or drop it."""
        work.ticket = next(self._numbers)
        if work.running is not None:
            return
        if not work.todo:
            del self._work[work.device]
            self.ledger.forget(work.device)
            return
        if work.todo == {Step.UNFILTER} and work.not_before != work.unfilter_at:
            self.ledger.forget(work.device)  # what failed was its report, which is through
        now = self._clock()
        due, step = min(
            (max(now, work.unfilter_at if step is Step.UNFILTER else work.not_before), step)
            for step in work.todo
        )
        if due > now:
            heapq.heappush(self._timers, (due, work.number, work.ticket, work))
            return
        place, is_urgent = work.place, work.is_urgent
        if step is Step.UNFILTER:
            place, is_urgent = work.unfilter_at + _Handicap.UPDATES, False
        elif step is Step.FILTER and work.device not in self.ledger.failures:
            place = min(place, now + _Handicap.FILTERS)
        kind = Kind(step, is_urgent, work.is_gone, work.batch_limits.get(step, sys.maxsize))
        heapq.heappush(self._queues[kind], (place, work.number, work.ticket, work))


def _trim(queue: list[_Entry]) -> bool:
    """Drop the outdated entries at the front, and tell whether any is left."""
    while queue and queue[0][2] != queue[0][3].ticket:
        heapq.heappop(queue)
    return bool(queue)
