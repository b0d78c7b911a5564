"""What is still to do for each device, and what goes next. The only record of it. No I/O.

Who goes next:

1. Steps that close a hole go first, and take turns.
2. All other work goes by its deadline: the time at which it came, plus its `Patience`.
3. A step whose needs are not free is passed over.

Nothing waits for ever. Later work gets later deadlines, and the steps that close holes cannot use
up what the others need: the firewall rests after each update, and its calls take no other's room.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from scanner.core.retry import Clock, Failure, RetryLedger, RetryPolicy
from scanner.neutron.common.interfaces import Scan
from scanner.neutron.pipeline.device import Life
from scanner.neutron.pipeline.table import AFTER_FETCH, ALL, SET_UP, Step
from scanner.neutron.pipeline.work import Work

FEW = 8  # of one scan's changes, this many are PROMPT, and the rest count as a burst
# In a rebuild or a hard reboot a tap is away for up to 5 s, and must come back to its filters.
KEEP_FILTERS = 6.0
# A port that the server refuses looks like an outage of the server, and only an
# attempt shows that one is over. So such a port never waits longer than this.
_LONGEST_SERVER_WAIT = 5.0
# The stock loop retries at each poll. While a port may pass too much, we wait no longer than that.
LONGEST_OPEN_WAIT = 2.0
_GROUPS = "the security groups"  # in a device's place, for REFRESH


class Patience:
    """The seconds that work is willing to wait. The smaller goes first, unless the other is old."""

    PROMPT = 0  # a few devices came, went or were updated
    MANY_LINKS = 100  # a burst of devices came, went or were re-created
    MANY_UPDATES = 300  # a burst of ports were updated
    UNFILTER = 300  # a device that has gone still has its filters
    RETRY = 450  # of a step that has failed
    ROUTINE = 600  # a sync, or the retry of a parked device


class Waiting(NamedTuple):
    what: str  # it waits for
    seconds: float
    failure: Failure | None
    retry_in: float


class Kind(NamedTuple):
    """Only work of one kind shares a batch."""

    step: Step
    is_gone: bool
    batch_limit: int


_Entry = tuple[float, int, int, Work]  # deadline or time, number, version


class Backlog:
    """A step stays here until it has worked. One that is added while it runs is run again."""

    def __init__(self, policy: RetryPolicy, clock: Clock = time.monotonic) -> None:
        self.ledger: RetryLedger[str] = RetryLedger(policy, clock)
        self._clock = clock
        self._work: dict[str, Work] = {}
        self._queues: dict[Kind, list[_Entry]] = collections.defaultdict(list)
        self._timers: list[_Entry] = []
        self._numbers = itertools.count()
        self._last_turns: dict[Kind, int] = {}
        self._uplink_event = -1  # when one last came

    def __contains__(self, device: str) -> bool:
        return device in self._work

    def __iter__(self) -> Iterator[str]:
        return iter(self._work.copy())

    def add_scan(self, scan: Scan, known: Collection[str] | None) -> None:
        """Take in a scan. `known` holds the previous scan's devices, and is None for the first."""
        replugged: set[str] = getattr(scan, "replugged", set())
        came = set() if known is None else set(scan["added"]).difference(known)
        for count, device in enumerate([*scan["removed"], *replugged, *came]):
            life = self._get(device).life.after_a_new_link(device in replugged)
            life = Life.GONE if device in scan["removed"] else life
            work = self._start_again(device, life)
            steps = [Step.UNFILTER] if life is Life.GONE else [*SET_UP]
            if device not in came:
                steps.append(Step.DOWN)
            self._add(work, steps, Patience.PROMPT if count < FEW else Patience.MANY_LINKS)
        for device in set(scan["added"]) - came:
            work = self._get(device)
            work.life = work.life.after_a_sync()
            self._add(work, SET_UP, Patience.ROUTINE)
        self.add_updates(set(scan["updated"]) - replugged)

    def add_updates(self, devices: Iterable[str], steps: Collection[Step] = SET_UP) -> None:
        """An update may be a failing device's cure, so that one is tried at once."""
        for count, work in enumerate(map(self._get, devices)):
            if work.life is not Life.GONE:
                work.not_before = 0.0
                self._add(work, steps, Patience.PROMPT if count < FEW else Patience.MANY_UPDATES)

    def add_removal(self, device: str) -> None:
        """Report a device that is gone as down once more."""
        work = self._get(device)
        work.life = Life.GONE
        self._add(work, [Step.DOWN], Patience.PROMPT)

    def add_group_change(self) -> None:
        """Queue a REFRESH, unless one is waiting already."""
        if not self._queues[Kind(Step.REFRESH, False, ALL)]:
            self._add(Work(_GROUPS, self._clock()), [Step.REFRESH], Patience.PROMPT)

    def take(self, size_of: Callable[[Kind], int]) -> tuple[Step, list[Work]] | None:
        """Return the next batch. `size_of` gives its most devices, or 0 if it must wait."""
        while self._timers and self._timers[0][0] <= self._clock():
            _, _, version, work = heapq.heappop(self._timers)
            if version == work.version:
                self._schedule(work)
        waiting = [kind for kind, queue in self._queues.items() if _trim(queue)]
        holes = [kind for kind in waiting if kind.step.row.closes_hole]
        others = [kind for kind in waiting if not kind.step.row.closes_hole]
        holes.sort(key=lambda kind: self._last_turns.get(kind, -1))
        others.sort(key=lambda kind: self._queues[kind][0][:2])
        for kind in holes + others:
            if kind.step.row.gathers and others[:1] != [kind]:
                continue
            if size := min(size_of(kind), kind.batch_limit):
                return kind.step, self._take_from(kind, size)
        return None

    def follow_with(self, work: Work, steps: Iterable[Step]) -> None:
        """Add what the running step has shown to be needed."""
        work.todo.update(steps)

    def end_round(self, work: Work) -> None:
        """Note that a device is set up, so that what follows is only an update."""
        if not work.has_link_changed:
            work.life = Life.KNOWN
            work.since = self._clock()

    def done(self, work: Work, *needless: Step) -> None:
        """End the running step, if it has not been ended yet."""
        if work.running is not None:
            if not work.has_link_changed:
                work.todo.difference_update(needless)
                is_updated_again = work.running is Step.FILTER and Step.FILTER in work.todo
                work.overtaking = Step.FETCH if is_updated_again else None
            if work.running is Step.DOWN and work.life is Life.GONE:
                self.ledger.forget(work.name)  # all that is left is to wait for UNFILTER
            work.running = None
            self._schedule(work)

    def postpone(self, work: Work, until: float) -> None:
        """End the running step, to run it again."""
        self._go_on_with(work, work.step_to_repeat(), until)

    def split(self, batch: list[Work]) -> None:
        """Take the devices of a failed batch in halves from now on, to find the one that fails."""
        for work in batch:
            work.batch_limits[work.running] = len(batch) // 2
            self.postpone(work, 0.0)

    def fail(self, work: Work, cause: str, by_server: bool, is_named: bool = False) -> Failure:
        """Count a failed attempt, and return it with the time of the next one.

        `is_named` tells that the step has worked for its batch, but has named this device as
        lacking a rule. That opens nothing, and it can be retried together with others.
        """
        self.ledger.fail(work.name, cause)
        failure = self.ledger.failures[work.name]
        longest = _LONGEST_SERVER_WAIT if by_server else math.inf
        if not is_named and work.running and work.running.row.closes_hole:
            longest = LONGEST_OPEN_WAIT
        failure = failure._replace(retry_at=min(failure.retry_at, self._clock() + longest))
        if work.running in AFTER_FETCH and self._uplink_event > work.fetch_event:
            failure = failure._replace(retry_at=self._clock())  # it came too late for this attempt
        work.deadline = failure.retry_at + (Patience.ROUTINE if failure.parked else Patience.RETRY)
        work.batch_limits[work.running] = ALL if is_named else 1
        self._go_on_with(work, work.retry_start(failure.attempts), failure.retry_at)
        return failure

    def pause(self, batch: list[Work], seconds: float) -> None:
        """Put off `batch` and all that waits now, as the server or the firewall is out."""
        until = self._clock() + seconds
        for work in batch:
            self._go_on_with(work, work.retry_start(), until)
        for work in list(self._work.values()):
            work.not_before = max(work.not_before, until)
            work.unfilter_at = max(work.unfilter_at, until)
            self._schedule(work)

    def retry_all_now(self) -> None:
        for work in list(self._work.values()):
            work.not_before = 0.0
            self._schedule(work)

    def note_uplink(self) -> None:
        """An uplink has come, so try each failed device at once, and those about to fail."""
        self.ledger.expedite()
        self._uplink_event = next(self._numbers)
        for work in list(self._work.values()):
            if work.name in self.ledger.failures:
                work.not_before = 0.0
                self._add(work, [], Patience.MANY_UPDATES)

    def due_times(self) -> list[float]:
        """Return the times at which `take` may have more to give. Some may be past."""
        return [at for at, *_ in self._timers[:1]]

    def waiting(self) -> dict[str, Waiting]:
        """Leave out the devices that only keep their filters. Any thread."""
        now, found = self._clock(), {}
        for device, work in self._work.copy().items():
            step, failure = (
                work.running or min(work.todo.copy(), default=None),
                self.ledger.failures.get(device),
            )
            if step and (step is not Step.UNFILTER or work.running or failure):
                what = step.row.running if work.running else f"its turn {step.row.queued}"
                retry_in = max(0.0, work.not_before - now)
                found[device] = Waiting(what, now - work.since, failure, retry_in)
        return found

    def has_untried_work(self) -> bool:
        return any(
            work.life is not Life.GONE and device not in self.ledger.failures
            for device, work in self._work.items()
        )

    def _get(self, device: str) -> Work:
        if device not in self._work:
            self._work[device] = Work(device, self._clock(), number=next(self._numbers))
        return self._work[device]

    def _start_again(self, device: str, life: Life) -> Work:
        """The device came or went, so its past failures say nothing any more."""
        work, now = self._get(device), self._clock()
        self.ledger.forget(device)
        work.todo &= {Step.DOWN}
        work.life, work.link_event = life, next(self._numbers)
        work.since, work.deadline, work.unfilter_at = now, math.inf, now + KEEP_FILTERS
        work.not_before, work.batch_limits, work.overtaking = 0.0, {}, None
        return work

    def _add(self, work: Work, steps: Iterable[Step], patience: float) -> None:
        work.todo.update(steps)
        work.deadline = min(work.deadline, self._clock() + patience)
        self._schedule(work)

    def _take_from(self, kind: Kind, size: int) -> list[Work]:
        queue = self._queues[kind]
        batch: list[Work] = []
        while len(batch) < size and _trim(queue):
            work = heapq.heappop(queue)[-1]
            work.todo.remove(kind.step)
            work.running = kind.step
            work.version = work.step_event = next(self._numbers)
            if kind.step is Step.FETCH:
                work.fetch_event = work.step_event
            batch.append(work)
        self._last_turns[kind] = next(self._numbers)
        return batch

    def _go_on_with(self, work: Work, step: Step | None, at: float) -> None:
        """End the running step, and have `step` run from `at` on."""
        if step is Step.FETCH and work.running in AFTER_FETCH:
            work.todo.difference_update(AFTER_FETCH)  # the new details say which it needs
        work.running = None
        if step is not None:
            work.todo.add(step)
            work.not_before = at
            if step is Step.UNFILTER:
                work.unfilter_at = at
        self._schedule(work)

    def _schedule(self, work: Work) -> None:
        """Put `work` in the queue of its next step, or among the timers, or drop it."""
        work.version = next(self._numbers)
        if work.running is not None:
            return
        if not work.todo:
            self._work.pop(work.name, None)
            self.ledger.forget(work.name)
            return
        now = self._clock()
        due, step = min(
            (max(now, work.unfilter_at if step is Step.UNFILTER else work.not_before), step)
            for step in work.todo
        )
        if due > now:
            heapq.heappush(self._timers, (due, work.number, work.version, work))
            return
        deadline = work.unfilter_at + Patience.UNFILTER if step is Step.UNFILTER else work.deadline
        for each in (step, *self._steps_that_may_overtake(work, step)):
            kind = Kind(each, work.life is Life.GONE, work.batch_limits.get(each, ALL))
            heapq.heappush(self._queues[kind], (deadline, work.number, work.version, work))

    def _steps_that_may_overtake(self, work: Work, step: Step) -> list[Step]:
        """The device waits for these too, and takes whichever gets its turn first."""
        if work.name in self.ledger.failures:
            return []
        if step in AFTER_FETCH and Step.FILTER in work.todo:
            return [Step.FILTER]  # a revoked group does not wait for the port's report
        if step is Step.FILTER and work.overtaking and work.overtaking in work.todo:
            return [work.overtaking]  # or endless updates would keep it from being wired
        return []


def _trim(queue: list[_Entry]) -> bool:
    """Drop the outdated entries at the front, and tell whether any is left."""
    while queue and queue[0][2] != queue[0][3].version:
        heapq.heappop(queue)
    return bool(queue)
