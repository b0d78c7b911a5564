"""Takes devices through their steps, one batch at a time, with one handler of failures.

A device's life, from the scan that finds it to ACTIVE and back:

1. FILTER. All waiting devices get their security groups in one go.
2. FETCH. A few at a time get their details, which sets their ports to BUILD.
3. PROTECT. Those few get their anti-spoofing.
4. WIRE. Each gets its bridge, MTU and state.
5. REPORT. Each is reported up. Its port is now ACTIVE, and the agent's extensions hear of it.
6. DOWN. When its link goes, its connections are cut, and it is reported down at once.
7. UNFILTER. When it has stayed away for some seconds, its filters and anti-spoofing go.

An update starts again at 1. A rebuild goes through 6 and then 1, whether or not a scan saw the
tap gone: only ACTIVE -> DOWN tells Nova of an unplug, so that report comes before the details.

A batch is one step for some devices. While it waits for the server, other batches run, and its
own devices are in none of them. So a port's calls keep their order, and a call that is never
answered holds up only the ports that it is about.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from scanner.core.histogram import Histogram
from scanner.core.retry import Clock
from scanner.core.text import describe, listing, printable
from scanner.core.timings import DELETE_GRACE
from scanner.neutron.pipeline import theirs
from scanner.neutron.pipeline.backlog import AFTER_FETCH, Backlog, Kind, Step, Work
from scanner.neutron.pipeline.faults import Faults
from scanner.neutron.pipeline.filters import Filters, OutdatedError
from scanner.neutron.pipeline.jobs import Job, Jobs
from scanner.neutron.pipeline.links import LinkWatch
from scanner.neutron.pipeline.steps import Steps

LOG = logging.getLogger(__name__)

_ALL = sys.maxsize
_SIZES = {Step.FETCH: 8, Step.PROTECT: _ALL, Step.UNFILTER: 64}  # or 1
_THEIR_SIZE = 64
_NEED_THE_SERVER = Step.FETCH, Step.REPORT, Step.DOWN
# Not for a device that is being deleted: BUILD -> DOWN would hide its unplug from Nova.
_NEED_THE_LINK = Step.FETCH, Step.REPORT


class Batches:
    def __init__(
        self, loop: Any, backlog: Backlog, links: LinkWatch, jobs: Jobs, clock: Clock
    ) -> None:
        self.steps = Steps(loop)
        self.filters = Filters(loop, clock)
        self.faults = Faults(loop, backlog, self.steps, self.filters, clock)
        self.time_to_active = Histogram((0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0))
        self.devices: Collection[Any] = ()  # of the last scan
        self._loop = loop
        self._backlog = backlog
        self._links = links
        self._jobs = jobs
        self._clock = clock
        self._scan: Mapping[str, Any] = {}
        self._uses_their_steps = self._was_groups_turn = False

    def note_scan(self, scan: Mapping[str, Any]) -> None:
        self._scan, self.devices = scan, scan["current"]
        self.filters.cut_connections(scan["removed"])
        if not self._uses_their_steps and not theirs.is_known_loop(self._loop):
            self._uses_their_steps = True
            LOG.info("This loop has steps of its own, so they get each batch whole")

    def start_next(self, only_fetched: bool = False) -> bool:
        """Start one job, and tell whether there was one to start."""
        if only_fetched:
            return self._start_batch(lambda kind: kind.step in AFTER_FETCH)
        sg_agent = self._loop.sg_agent
        if self.filters.is_refresh_due() and not self._backlog.paused and self._may_filter():
            # Groups and ports take turns at the firewall, so that neither starves the other.
            # Urgent ports need no turn: they go while the firewall rests.
            if self._was_groups_turn and self._start_batch(_takes_turns):
                return True
            devices, sg_agent.devices_to_refilter = sg_agent.devices_to_refilter, set()
            self._was_groups_turn = True
            self._jobs.start("a change to security groups", self._refresh_groups(devices))
            return True
        return self._start_batch(lambda _: True)

    def _start_batch(self, is_wanted: Callable[[Kind], bool]) -> bool:
        if taken := self._backlog.take(lambda kind: is_wanted(kind) and self._size_of(kind)):
            step, batch = taken
            self._was_groups_turn &= step is not Step.FILTER or batch[0].is_urgent
            name = f"step {step.name} for [{listing(work.device for work in batch)}]"
            self._jobs.start(name, self._run(step, batch))
        return bool(taken)

    def _size_of(self, kind: Kind) -> int:
        if kind.step is Step.FILTER:
            return _ALL if self._may_filter(kind.is_urgent) else 0
        if self.filters.unclaimed or (kind.step in _NEED_THE_SERVER and not self._jobs.has_room()):
            return 0
        if self._is_theirs(kind.step, kind.is_gone):
            # With l2population their first report must find all of a network's ports in BUILD.
            return _ALL if self.steps.l2population.is_on else _THEIR_SIZE
        return _SIZES.get(kind.step, 1)

    def _may_filter(self, is_urgent: bool = False) -> bool:
        return self._jobs.has_room() and self.filters.may_start(is_urgent)

    def _is_theirs(self, step: Step, is_gone: bool) -> bool:
        return self._uses_their_steps and (step is Step.FETCH or (step is Step.DOWN and is_gone))

    def _run(self, step: Step, batch: list[Work]) -> Job:
        try:
            if step in _NEED_THE_LINK:
                batch = self._without_going(batch)
            if batch:
                yield from self._take(step, batch)
        except OutdatedError:
            for work in batch:
                self._backlog.postpone(work, 0.0)
        except Exception as error:
            if batch := self._without_going(batch):
                yield from self.faults.settle(batch, error)
        else:
            for work in batch:
                self._backlog.done(work)
            if self.faults.outages and any(w.device not in self._backlog for w in batch):
                self.faults.outages = 0
                self._loop.fullsync = True  # the outage may have swallowed updates
        finally:
            for work in batch:
                if work.running is step:  # the handling of its failure has failed too
                    self._backlog.postpone(work, self._clock() + 1)

    def _take(self, step: Step, batch: list[Work]) -> Job:
        steps, first = self.steps, batch[0]
        devices = {work.device for work in batch}
        new = {work.device for work in batch if work.is_new}
        are_back = {work.device for work in batch if work.is_back}
        if self._is_theirs(step, first.is_gone):
            self._call_their_steps(batch, devices, new)
        elif step is Step.FILTER:
            yield from self.filters.set_up(devices, new, are_back)
        elif step is Step.FETCH:
            yield from self._fetch(batch)
        elif step is Step.PROTECT:
            steps.protect(devices, are_back)
        elif step is Step.WIRE:
            steps.wire(first.device)
        elif step is Step.REPORT:
            yield from steps.report(first.device)
            self._note_reported(first)
        elif step is Step.DOWN:
            yield from steps.report_down(first.device, is_back=not first.is_gone)
        else:
            self._unfilter(devices)

    def _fetch(self, batch: list[Work]) -> Job:
        by_device = {work.device: work for work in batch}
        for details in (yield from self.steps.fetch(list(by_device))):
            work = by_device[details["device"]]
            if not work.is_stale:
                self._links.note_details(details)
                if self.steps.remember(details):
                    self._backlog.follow_with(work, AFTER_FETCH)
                elif work.is_back:
                    self._backlog.follow_with(work, [Step.PROTECT])

    def _note_reported(self, work: Work) -> None:
        port = self.steps.ports[work.device]
        if port.is_up and not work.is_stale:
            self._links.note_wired(port.details)
            if work.has_appeared:
                seconds = self._clock() - work.since
                self.time_to_active.add(seconds)
                name = printable(work.device)
                LOG.info("Device %s is ACTIVE, %.1f s after it appeared", name, seconds)
        self._backlog.end_round(work)

    def _unfilter(self, devices: set[Any]) -> None:
        """A device that has come back meanwhile gets its rules anew after the next scan."""
        if devices := devices - self._links.came_since_scan():
            self.filters.remove(set(devices))
        if devices := devices - self._links.came_since_scan():
            self._loop.mgr.delete_arp_spoofing_protection(devices)

    def _call_their_steps(self, batch: list[Work], devices: set[Any], new: set[Any]) -> None:
        if batch[0].is_gone:
            theirs.process(self._loop, self._scan, removed=devices)
            for work in batch:
                self._backlog.done(work, Step.UNFILTER)
        else:
            theirs.process(self._loop, self._scan, added=new, updated=devices - new)

    def _refresh_groups(self, devices: set[Any]) -> Job:
        try:
            devices = yield from self.filters.refresh_groups(devices)
        except Exception as error:
            LOG.warning("Cannot refresh the groups; taking each port's: %s", describe(error))
            self._loop.sg_agent.devices_to_refilter -= devices
        self._backlog.add_updates(devices.intersection(self._scan["current"]), [Step.FILTER])

    def _without_going(self, batch: list[Work]) -> list[Work]:
        """Put off the devices that seem to be going, until a scan can tell."""
        going = self._links.take_going([work.device for work in batch if not work.is_gone])
        rest = []
        for work in batch:
            if work.device in going or work.is_stale:
                self._backlog.postpone(work, self._clock() + DELETE_GRACE)
            else:
                rest.append(work)
        return rest


def _takes_turns(kind: Kind) -> bool:
    return kind.step is Step.FILTER and not kind.is_urgent
