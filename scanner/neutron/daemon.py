"""The loop's passes: sleep, scan, take a batch, run it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from scanner.core.diff import DeviceInfo, diff_devices
from scanner.core.ports import device_of
from scanner.core.retry import Clock, RetryPolicy
from scanner.core.text import describe
from scanner.neutron import faults, heartbeat
from scanner.neutron.activity import Activity
from scanner.neutron.backlog import LONGEST_SERVER_WAIT, Backlog, Todo
from scanner.neutron.batch import BatchRunner
from scanner.neutron.links import LinkWatch
from scanner.neutron.sleeper import Sleeper, after_each_rpc

LOG = logging.getLogger(__name__)

OUTAGE_BACKOFF = RetryPolicy(max_attempts=5, retry_delay=0.5, cooldown=LONGEST_SERVER_WAIT)
_LONGEST_STOP = 5.0


class Daemon:
    """All that the mixin adds to one of Neutron's loops. Making one opens nothing."""

    def __init__(self, loop: Any, clock: Clock = time.monotonic) -> None:
        self._loop = loop
        self._backlog = Backlog(RetryPolicy(), clock)
        self._activity = Activity(clock)
        self._links = LinkWatch(loop, self._backlog.add_update, clock)
        self._sleeper = Sleeper(self._links)
        self.runner = BatchRunner(loop, self._backlog, self._links, self._activity, clock)
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._endpoint: object = None
        self._previous: Mapping[str, Any] | None = None
        self._firewall_is_new = True
        self._needs_sync = False
        self._outages = 0  # passes in a row that met one

    def run(self, policy: RetryPolicy) -> None:
        """Make passes until `stop`."""
        self._backlog.ledger.policy = policy
        self._firewall_is_new, self._needs_sync, self._outages = True, True, 0
        if self._endpoint is not self._loop.rpc_callbacks:
            self._endpoint = self._loop.rpc_callbacks
            after_each_rpc(self._endpoint, self._on_rpc)
        self._ended.clear()
        self._thread = threading.current_thread()
        try:
            with self._sleeper:
                while not self.runner.stopping:
                    self._pass_and_sleep()
        finally:
            self._ended.set()

    def stop(self) -> None:
        """End the loop, and give it a moment to finish the device that it is at."""
        self.runner.stopping = True
        self._sleeper.wake_now()
        if self._thread not in (None, threading.current_thread()):
            self._ended.wait(_LONGEST_STOP)

    def scan(self, previous: Mapping[str, Any] | None, sync: bool) -> DeviceInfo:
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
        if stuck := self._activity.stuck():
            LOG.warning("The agent's loop has been stuck %s", stuck)
        scanner = self._links.scanner
        counters = {} if scanner is None else vars(scanner.stats)
        heartbeat.update(configuration, self._backlog.ledger.parked(), stuck, counters)

    def make_pass(self) -> float:
        """Scan, and run one batch. Return the seconds to sleep before the next pass."""
        scan = self._scan_into_backlog()
        if self._firewall_is_new:
            self._set_first_filters(scan["current"])
        self._run_batch(scan)
        if waiting := self._backlog.take_filters():
            try:
                self.runner.set_filters(waiting)
            except Exception as error:
                LOG.warning("Cannot set all filters at once; each batch will: %s", describe(error))
        seconds = self._backlog.seconds_to_next()
        if seconds != 0 or not self._backlog.has_untried_work():
            self._loop.iter_num += 1  # the first sync is through, so the agent counts as started
        longest: float = self._loop.polling_interval
        return longest if seconds is None else min(seconds, longest)

    def _pass_and_sleep(self) -> None:
        try:
            if seconds := self.make_pass():
                self._sleeper.sleep(seconds)
        except Exception:
            LOG.exception("Error in agent loop")
            self._note_outage()
            self._sleeper.back_off(OUTAGE_BACKOFF.delay(self._outages))

    def _scan_into_backlog(self) -> Mapping[str, Any]:
        loop, previous = self._loop, self._previous
        if loop.fullsync:
            loop.fullsync, self._needs_sync = False, True
            self._backlog.retry_all_now()
        sync = previous is None or (self._needs_sync and not self._backlog.paused)
        with self._activity.doing("the scan"):
            scan = loop.scan_devices(previous=previous, sync=sync)
        if not isinstance(scan, DeviceInfo):  # a subclass made its own dict
            scan = DeviceInfo(scan)
            scan.replugged = diff_devices(previous, scan["current"], scan["timestamps"]).replugged
        self._backlog.add_scan(scan, previous["current"] if previous else None)
        self._links.end_scan(scan["timestamps"])
        if sync:
            self._needs_sync = False
        # The backlog knows what is still to do, so a sync need not repeat this scan's changes.
        self._previous = {**scan, "updated": set(), "removed": set()}
        return scan

    def _set_first_filters(self, devices: Iterable[Any]) -> None:
        """Tell a new firewall driver of all devices at once.

        Its first apply drops the rules of every port that it has not been told of.
        So until this has worked for each device that has rules, nothing else may run.
        """
        self._activity.blocked_by("the first filters of the running ports")
        try:
            if devices:
                self.runner.set_filters(dict.fromkeys(devices, Todo.ADD))
        except Exception:
            LOG.exception("Cannot set the filters of all devices; trying those that have rules")
            if running := faults.having_old_rules(self._loop, devices):
                self.runner.set_filters(dict.fromkeys(running, Todo.ADD))
        self._activity.blocked_by(None)
        self._firewall_is_new = False

    def _run_batch(self, scan: Mapping[str, Any]) -> None:
        sg_agent, paused = self._loop.sg_agent, self._backlog.paused
        batch = self._backlog.take()
        refilter = sg_agent.firewall_refresh_needed() and not paused
        if batch or refilter:
            if not self.runner.run(batch, scan):
                self._note_outage()
                return
            has_port_update = any(todo == Todo.FILTER | Todo.UPDATE for todo in batch.values())
            if refilter or has_port_update:
                self._sleeper.note_rpc_work(self._loop.polling_interval)
        if not self._needs_sync:
            self._outages = 0

    def _note_outage(self) -> None:
        LOG.warning("Out of sync with the plugin; backing off before a sync")
        self._needs_sync = True  # the outage may have swallowed updates
        self._outages += 1
        self._backlog.pause(OUTAGE_BACKOFF.delay(self._outages))

    def _on_rpc(self, name: str, arguments: Mapping[str, Any]) -> None:
        self._sleeper.wake_for_rpc()
        # After a live migration Neutron takes the tap off its bridge on purpose.
        if name == "binding_deactivate" and arguments.get("host") == faults.this_host():
            self._links.note_inactive(device_of(arguments.get("port_id", "")))
