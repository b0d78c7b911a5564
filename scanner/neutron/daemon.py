"""The loop's passes: sleep, scan, take answers, start batches."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

from scanner.core.diff import DeviceInfo, diff_devices
from scanner.core.retry import Clock, RetryPolicy
from scanner.neutron import heartbeat
from scanner.neutron.common.activity import Activity
from scanner.neutron.common.interfaces import Arguments, Loop, Scan, StockLoop
from scanner.neutron.common.jobs import Jobs, start_thread
from scanner.neutron.host.looks import LONGEST_TURN
from scanner.neutron.pipeline.adapters import adapter_for
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.sleeper import Sleeper, around_each_rpc
from scanner.neutron.pipeline.watch import DeviceWatch
from scanner.neutron.status.checks.checker import Checker
from scanner.neutron.status.checks.finding import Fails
from scanner.neutron.status.health import Health
from scanner.neutron.status.report import Reporter
from scanner.neutron.status.service import Service
from scanner.neutron.upkeep import Upkeep

LOG = logging.getLogger(__name__)

_LONGEST_STOP = 5.0
_STOCK_SCAN_EVERY = 60.0  # seconds; with a stock manager, whatever changes wakes the loop
_LONGEST_PASS = 0.01  # seconds; then it looks for new work before it starts another batch


class Daemon:
    """All that the mixin adds to one of Neutron's loops. Making one opens nothing."""

    def __init__(self, loop: Loop, clock: Clock = time.monotonic) -> None:
        self.stopping = False
        self._loop = loop
        self._clock = clock
        self._backlog = Backlog(RetryPolicy(), clock)
        self._activity = Activity(clock)
        self._adapter = adapter_for(loop)
        self._links = DeviceWatch(loop, self._adapter, self._backlog.add_updates)
        self._sleeper = Sleeper(self._links)
        self.jobs = Jobs(self._activity, self._sleeper.wake, clock)
        self._batches = Batches(loop, self._adapter, self._backlog, self._links, self.jobs, clock)
        self.health = Health(loop, self._activity, self.jobs, clock)
        self._status: Service | None = None
        self._upkeep: Upkeep | None = None
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._endpoint: object = None
        self._previous: Scan | None = None
        self._scan_at = 0.0  # at the latest

    def run(self, policy: RetryPolicy) -> None:
        """Make passes until `stop`."""
        self._backlog.ledger.policy = policy
        self._ended.clear()
        self._thread = threading.current_thread()
        try:
            with self._sleeper:
                while not self.stopping:
                    self._pass_and_sleep()
                self._finish_fetched_devices()
        finally:
            if self._status:
                self._status.close()
            self._ended.set()

    def wake(self) -> None:
        self._sleeper.wake()

    def stop(self, stop_neutron: Callable[[], None]) -> None:
        """Each listener takes seconds to stop, so ours does that beside Neutron's."""
        ours = None
        if upkeep := self._upkeep:
            with contextlib.suppress(RuntimeError):  # the process may have no more threads
                ours = start_thread(upkeep.address_groups.stop(), 0)
        try:
            stop_neutron()  # it can take half a minute, and taps may come meanwhile
        finally:
            self._end_loop()
        if ours:
            ours.join(_LONGEST_STOP)

    def _end_loop(self) -> None:
        """Give it a moment to take its ports out of BUILD."""
        self.stopping = True
        self._sleeper.wake()
        if self._thread not in (None, threading.current_thread()):
            self._ended.wait(_LONGEST_STOP)

    def scan(self, previous: Scan | None, sync: bool) -> DeviceInfo:
        """Return what the stock `scan_devices` does, and which devices were re-created."""
        manager = self._loop.mgr
        updated = set(self._loop.rpc_callbacks.get_and_clear_updated_devices())
        updated |= self._links.begin_scan()
        current = manager.get_all_devices()
        stamps = manager.get_devices_modified_timestamps(current)
        if self._links.scanner is not None and None in stamps.values():  # gone between the calls
            current = {device for device in current if stamps.get(device, 0) is not None}
            stamps = {device: stamp for device, stamp in stamps.items() if stamp is not None}
        if previous is None:
            manager.delete_unreferenced_arp_protection(current)
        return diff_devices(previous, current, stamps, updated, sync)

    def add_to_heartbeat(self, configuration: dict[str, Any]) -> None:
        """Put our part in the heartbeat, and warn if the loop is stuck."""
        if stuck := self.health.stuck():
            LOG.warning("The agent's loop has been stuck %s", stuck)
        scanner, waiting = self._links.scanner, self._backlog.waiting()
        waits = [each.seconds for each in waiting.values()]
        counters = {"waiting": len(waits), "longest_wait": round(max(waits, default=0), 1)}
        counters.update({} if scanner is None else vars(scanner.stats))
        if upkeep := self._upkeep:
            counters["repairs"] = sum(upkeep.repairs.counts.values())
        damage, verdict = {}, None
        if status := self._status:
            findings = status.reporter.findings()
            damage = {each.subject: each.what for each in findings if each.fails is Fails.HOST}
            verdict = status.reporter.why_unsound(waiting, findings) or heartbeat.SOUND
        parked = self._backlog.ledger.parked()
        heartbeat.update(configuration, parked, stuck, counters, damage, verdict)

    def make_pass(self) -> float:
        """Do what can be done now, or some of it. Return the seconds to sleep."""
        loop, filters, began = self._loop, self._batches.filters, self._clock()
        self.health.passed_at = began
        is_start = self._endpoint is not loop.rpc_callbacks
        if is_start or loop.fullsync or self._links.read() or self._clock() >= self._scan_at:
            self._scan_into_backlog(is_start)
        self.jobs.take_answers()
        if self._upkeep and self._status:
            self._upkeep.check()
            self.health.is_connected = self._upkeep.reconnects.is_connected()
            self._status.check(has_time=self._clock() < began + LONGEST_TURN)
        blocker = "the first filters of the running ports" if filters.is_starting else None
        self._activity.blocked_by(blocker)
        end = self._clock() + _LONGEST_PASS
        while (is_busy := self._batches.start_next()) and self._clock() < end:
            self.jobs.take_answers()
        if not self._backlog.has_untried_work():
            loop.iter_num += 1  # the first sync is through, so the agent counts as started
        # A wait that has ended since the pass began may have been looked at a moment too soon.
        due = [at for at in self._backlog.due_times() + filters.due_times() if at > began]
        due += [
            at
            for part in (self.jobs, self._upkeep, self._status)
            if part is not None
            for at in part.due_times()
        ]
        seconds = min([self._scan_at, *due]) - self._clock()
        return 0.0 if is_busy or loop.fullsync else max(0.0, seconds)

    def _pass_and_sleep(self) -> None:
        try:
            if seconds := self.make_pass():
                self._sleeper.sleep(seconds, self._upkeep.filenos() if self._upkeep else [])
            else:
                time.sleep(0)  # under eventlet, the heartbeat and the RPCs run only if we yield
        except Exception:
            LOG.exception("Error in agent loop")
            self._loop.fullsync = True  # the scan may have swallowed updates
            self._sleeper.back_off(self._batches.faults.note_outage(), lambda: self.stopping)

    def _finish_fetched_devices(self) -> None:
        end = self._clock() + _LONGEST_STOP
        while self._clock() < end:
            self.jobs.take_answers()
            if not self._batches.start_next(only_fetched=True):
                if not self.jobs:
                    return
                self._sleeper.back_off(0.01, lambda: False)

    def _scan_into_backlog(self, is_start: bool) -> None:
        loop, previous = self._loop, self._previous
        sync, loop.fullsync = is_start or loop.fullsync, False
        self._scan_at = self._clock() + (
            _STOCK_SCAN_EVERY if self._upkeep else loop.polling_interval
        )
        if sync:
            LOG.info("%s Agent out of sync with plugin!", loop.agent_type)
            self._backlog.retry_all_now()
            self._batches.steps.l2population.joined.clear()
        with self._activity.doing("the scan"):
            scan = loop.scan_devices(previous=previous, sync=sync)
            if is_start:  # Neutron has made a new firewall and a new endpoint
                self._begin(scan["current"])
        if not isinstance(scan, DeviceInfo):  # a subclass made its own dict
            scan = DeviceInfo(scan)
            scan.replugged = diff_devices(previous, scan["current"], scan["timestamps"]).replugged
        self._backlog.add_scan(scan, previous["current"] if previous else None)
        # The backlog knows what is still to do, so a sync need not repeat this scan's changes.
        self._previous = {**scan, "updated": set(), "removed": set()}
        self._batches.note_scan(scan)
        self._links.end_scan(scan["timestamps"])

    def _begin(self, devices: set[str]) -> None:
        loop = self._loop
        self._batches.begin(devices)
        if loop._scanner_looks_for_damage and self._upkeep is None:
            stock = cast(StockLoop, loop)
            wake, clock = self._sleeper.wake, self._clock
            upkeep = self._upkeep = Upkeep(stock, self._batches, self._activity, wake, clock)
            checker = Checker(stock, upkeep.survey, self._batches, self._backlog, wake, clock)
            reporter = Reporter(
                stock, self._backlog, self._batches, upkeep, checker, self.health, clock
            )
            self._status = Service(loop, reporter, checker, upkeep.look_now, wake, clock)
        if self._status:
            self._status.open(loop.agent_binary)
        self._endpoint = loop.rpc_callbacks
        around_each_rpc(self._endpoint, self._hearing)
        self._scan_at = 0.0  # for the RPCs that came before that

    @contextlib.contextmanager
    def _hearing(self, name: str, arguments: Arguments) -> Iterator[None]:
        self._before_rpc(name, arguments)
        try:
            with (
                self._upkeep.hearing(name, arguments) if self._upkeep else contextlib.nullcontext()
            ):
                yield
        finally:
            self._after_rpc()

    def _before_rpc(self, name: str, arguments: Arguments) -> None:
        steps = self._batches.steps
        self._batches.filters.hear(name, arguments)
        steps.hear(name, arguments)
        if self._status:
            self._status.reporter.updates.hear(name, arguments)
        # The server has counted no ACTIVE port here. Any that we have must be reported again.
        if networks := steps.l2population.hear(name, arguments):
            self._loop.rpc_callbacks.updated_devices.update(
                device
                for device, port in steps.ports.copy().items()
                if port.is_up and port.details["network_id"] in networks
            )

    def _after_rpc(self) -> None:
        self._scan_at = 0.0
        self._sleeper.wake()
