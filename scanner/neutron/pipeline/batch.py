"""Takes devices through their steps, one batch at a time, with one handler of failures.

A batch is one step for some devices. While it waits for the server, other batches run, and its
own devices are in none of them. So a port's calls keep their order, and a call that is never
answered holds up only the ports that it is about.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Collection

from scanner.core.retry import Clock
from scanner.core.text import listing
from scanner.core.timings import DELETE_GRACE
from scanner.neutron.common.interfaces import Loop, Scan
from scanner.neutron.common.jobs import Job, Jobs
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.pipeline import foreign
from scanner.neutron.pipeline.adapters import Adapter
from scanner.neutron.pipeline.backlog import Backlog, Kind
from scanner.neutron.pipeline.device import Life, NotYetError, SomeFailedError
from scanner.neutron.pipeline.faults import Faults
from scanner.neutron.pipeline.steps import Steps
from scanner.neutron.pipeline.table import AFTER_FETCH, ALL, Needs, Step
from scanner.neutron.pipeline.watch import DeviceWatch
from scanner.neutron.pipeline.work import Work

LOG = logging.getLogger(__name__)

_FOREIGN_BATCH_SIZE = 64


class Batches:
    def __init__(
        self,
        loop: Loop,
        adapter: Adapter,
        backlog: Backlog,
        links: DeviceWatch,
        jobs: Jobs,
        clock: Clock,
    ) -> None:
        self.filters = Filters(loop, adapter.bridge_manager is not None, jobs, clock)
        self.steps = Steps(loop, adapter, self.filters, links, self._refilter, clock)
        self.faults = Faults(loop, backlog, self.steps, self.filters, clock)
        self.time_to_active = self.steps.time_to_active
        self.devices: Collection[str] = ()  # of the last scan
        self.running: collections.Counter[Step] = collections.Counter()  # batches, by step
        self.finished = 0  # batches
        self.adapter = adapter
        self.backlog = backlog
        self.jobs = jobs
        self._loop = loop
        self._links = links
        self._clock = clock
        self._scan: Scan = {}
        self._has_foreign_steps = False

    def begin(self, devices: Collection[str]) -> None:
        """Take on the firewall and the extensions that Neutron has made, on a host of `devices`."""
        self._has_foreign_steps = not foreign.is_known_loop(self._loop)
        if self._has_foreign_steps:
            LOG.info("This loop has steps of its own, so they get each batch whole")
        self.filters.begin(devices)
        self.steps.policies.begin()

    def note_scan(self, scan: Scan) -> None:
        self._scan, self.devices = scan, scan["current"]
        self.filters.cut_connections(scan["removed"])

    def start_next(self, only_fetched: bool = False) -> bool:
        """Start one job, and tell whether there was one to start."""
        if self.filters.is_refresh_due():
            self.backlog.add_group_change()
        wanted = AFTER_FETCH if only_fetched else tuple(Step)
        if taken := self.backlog.take(lambda k: self._size_of(k) if k.step in wanted else 0):
            step, batch = taken
            name = f"step {step.name} for [{listing(work.name for work in batch)}]"
            self.jobs.start(name, self._run(step, batch), step.row.needs is Needs.FIREWALL)
        return bool(taken)

    def _size_of(self, kind: Kind) -> int:
        # A re-created device takes DOWN before its FILTER, and that leaves the firewall alone.
        may_run_at_start = kind.step in (Step.FILTER, Step.DOWN) and not kind.is_gone
        if self.filters.is_starting and not may_run_at_start:
            return 0
        if not self._is_free(kind.step.row.needs):
            return 0
        if self._is_foreign(kind.step, kind.is_gone):
            # With l2population their first report must find all of a network's ports in BUILD.
            return ALL if self.steps.l2population.is_on else _FOREIGN_BATCH_SIZE
        return kind.step.row.batch_size

    def _is_free(self, needs: Needs) -> bool:
        if needs is Needs.FIREWALL:
            return self.filters.is_free()
        return needs is Needs.NOTHING or self.jobs.has_room()

    def _is_foreign(self, step: Step, is_gone: bool) -> bool:
        return self._has_foreign_steps and (step is Step.FETCH or (step is Step.DOWN and is_gone))

    def _run(self, step: Step, batch: list[Work]) -> Job:
        self.running[step] += 1
        try:
            if step.row.needs_link:
                batch = self._without_going(batch)
            if batch:
                yield from self._take(step, batch)
        except NotYetError as wait:
            for work in batch:
                self.backlog.postpone(work, self._clock() + wait.seconds)
        except SomeFailedError as error:
            self.faults.settle_named(batch, error.causes)
        except Exception as error:
            if batch := self._without_going(batch):
                yield from self.faults.settle(batch, error)
        else:
            for work in batch:
                self.backlog.done(work)
            is_one_through = any(work.name not in self.backlog for work in batch)
            if self.faults.outages and is_one_through and step is not Step.REFRESH:
                self.faults.outages = 0
                self._loop.fullsync = True  # the outage may have swallowed updates
        finally:
            self.running[step] -= 1
            self.finished += 1
            for work in batch:
                if work.running is step:  # the handling of its failure has failed too
                    self.backlog.postpone(work, self._clock() + 1)

    def _take(self, step: Step, batch: list[Work]) -> Job:
        if self._is_foreign(step, batch[0].life is Life.GONE):
            self._call_foreign_steps(batch)
            return
        yield from step.row.run(self.steps, batch) or ()
        for work in batch:
            if step is Step.FETCH and not work.has_link_changed:
                needed = (s for s in Step if (asks := s.row.after_fetch) and asks(self.steps, work))
                self.backlog.follow_with(work, needed)
            elif step is Step.REPORT:
                self.backlog.end_round(work)

    def _call_foreign_steps(self, batch: list[Work]) -> None:
        devices = {work.name for work in batch}
        if batch[0].life is Life.GONE:
            for device in devices:
                self.steps.ports.pop(device, None)
            foreign.process(self._loop, self._scan, removed=devices)
            for work in batch:
                self.backlog.done(work, Step.UNFILTER)
        else:
            new = {work.name for work in batch if work.life.is_new}
            seen = foreign.process(self._loop, self._scan, added=new, updated=devices - new)
            self.steps.note_foreign_set_up(seen.fetched, seen.reports)

    def _refilter(self, devices: set[str]) -> None:
        self.backlog.add_updates(devices.intersection(self.devices), [Step.FILTER])

    def _without_going(self, batch: list[Work]) -> list[Work]:
        """Put off the devices that seem to be going, until a scan can tell."""
        going = self._links.take_going([work.name for work in batch if work.life is not Life.GONE])
        rest = []
        for work in batch:
            if work.name in going or work.has_link_changed:
                self.backlog.postpone(work, self._clock() + DELETE_GRACE)
            else:
                rest.append(work)
        return rest
