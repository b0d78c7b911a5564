"""Takes one batch through Neutron's own steps, and settles each device's outcome.

A device's life, from the scan that finds it to ACTIVE and back:

1. A scan puts it in the backlog, and the backlog puts it in a batch.
2. If its link was re-created, the old one is reported down first, and the agent's
   extensions forget it. Its filters stay on. (`unplugging`)
3. Neutron sets the filters of the whole batch in one go. Devices that must wait for
   a later batch get theirs right after the first one. (`set_filters`)
4. Neutron fetches the details of a few devices at a time, which sets their ports
   to BUILD. A device that is being deleted is left out, since BUILD -> DOWN would
   hide its unplug from Nova. The group gets its anti-spoofing. (`wiring`)
5. For each device in turn, Neutron wires it and reports it up. Its port is now
   ACTIVE, and the agent's extensions hear of it. (`wiring`)
6. When its link goes, it is reported down at once. (`unplugging`)
7. When it has stayed away for some seconds, its filters and anti-spoofing go.

So a rebuild takes one of two paths. If the tap is back before a scan sees it gone,
step 2 reports it down. If not, step 6 does, and its return cancels step 7 and starts
again at step 3.

The loop does not wait for each report: `rpcs` keeps a few in flight. A device's next
step follows when its own report is answered, and each step of the batch ends only
when all its reports are. So the calls about one port keep their order.

Between two groups of devices, the batch gives way if there is fresh work. Whatever
has not worked stays in the backlog, and `faults` decides what each failure costs.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from scanner.core.diff import DeviceInfo
from scanner.core.retry import Clock
from scanner.core.text import listing, printable
from scanner.neutron.activity import Activity
from scanner.neutron.backlog import Backlog, Batch, Todo
from scanner.neutron.faults import Faults
from scanner.neutron.links import LinkWatch
from scanner.neutron.patches import replaced
from scanner.neutron.progress import Progress, Stock
from scanner.neutron.rpcs import Rpcs
from scanner.neutron.unplugging import UnpluggingSteps
from scanner.neutron.wiring import WiringSteps

LOG = logging.getLogger(__name__)

_GROUP = 8  # devices, which take a second or two
_LONGEST_BATCH = 15.0  # seconds; then retries and security group changes get their turn


class BatchRunner:
    """`run` calls the loop's `process_network_devices`, and the mixin calls back for each step.

    Outside `run`, as when a test calls the loop directly, each step is the stock one.
    """

    def __init__(
        self,
        loop: Any,
        backlog: Backlog,
        links: LinkWatch,
        activity: Activity,
        clock: Clock = time.monotonic,
    ) -> None:
        self.stopping = False
        self.rpcs = Rpcs(activity, clock)
        self._loop = loop
        self._backlog = backlog
        self._links = links
        self._activity = activity
        self._clock = clock
        self._faults = Faults(loop, backlog, activity, clock)
        self._running = False
        self._progress = Progress({}, set(), backlog, clock)
        self._wiring = WiringSteps(loop, links, self.rpcs, activity, clock)
        self._unplugging = UnpluggingSteps(loop, self.rpcs, activity, clock)

    def run(self, batch: Batch, scan: Mapping[str, Any]) -> bool:
        """Process `batch` and any pending refilter. Return False if there is an outage."""
        current = set(scan["current"])
        progress = Progress(batch, current, self._backlog, self._clock, lambda: self.stopping)
        self._progress, unsettled = progress, progress.unsettled
        sg_agent = self._loop.sg_agent
        sg_agent.devices_to_refilter |= {d for d, todo in batch.items() if todo == Todo.FILTER}
        # Neutron replaces this set before its RPC, so a failure would lose what is in it.
        refilters = sg_agent.devices_to_refilter
        error = None
        try:
            with self._activity.doing(f"the filters of [{listing(unsettled | refilters)}]"):
                failed = self._process(_as_device_info(batch, scan))
        except Exception as caught:
            failed, error = True, caught

        lost: set[Any] = set()
        if error and sg_agent.devices_to_refilter is not refilters:
            lost = (refilters & current) - unsettled
        if failed:
            progress.fail(set(unsettled), error)
        else:
            for device in list(unsettled):  # only refiltered, or left out by a subclass
                progress.done(device, batch[device] & ~Todo.REMOVE_FILTERS)
        self._remove_filters(_having(batch, Todo.REMOVE_FILTERS))
        return self.stopping or self._faults.settle(progress.failures, lost, progress.any_worked)

    def set_filters(self, devices: Batch) -> None:
        """Step 3, ahead of the devices' own batches. On an exception those will do it."""
        sg_agent = self._loop.sg_agent
        new, updated = _having(devices, Todo.ADD), _having(devices, Todo.UPDATE)
        refilters = sg_agent.devices_to_refilter
        try:
            with self._activity.doing(f"the filters of [{listing(devices)}]"):
                sg_agent.setup_port_filters(new, updated)
        except Exception:
            sg_agent.devices_to_refilter |= refilters
            raise
        for device in new | updated:
            self._backlog.done(device, Todo.FILTER)

    def report_replugged(self, info: Mapping[str, Any], stock: Stock) -> Mapping[str, Any]:
        """Step 2. It comes before the details, as only ACTIVE -> DOWN tells Nova of an unplug.

        Return `info` without the devices whose down report failed or was put off.
        """
        replugged = getattr(info, "replugged", ())
        self._report_all_down(replugged, stock, is_back=True)
        if self._running and (later := set(replugged) - self._progress.unsettled):
            return {**info, "added": info["added"] - later, "updated": info["updated"] - later}
        return info

    def report_removed(self, devices: Collection[Any], stock: Stock) -> Any:
        """Step 6."""
        if not self._running:
            return stock(devices)
        self._report_all_down(devices, stock, is_back=False)
        return False

    def fetch_and_wire(self, devices: Collection[Any], stock: Stock) -> Any:
        """Step 4."""
        if not self._running:
            return stock(devices)
        with self.rpcs:
            for group in self._groups_while_running(devices):
                going = self._links.take_going(group)
                for device in going:
                    self._progress.postpone(device)
                if group := [device for device in group if device not in going]:
                    self._wiring.fetch_group(self._progress, group, stock)
        return False

    def wire(self, details: Mapping[str, Any], stock: Stock) -> None:
        """Step 5."""
        device = details["device"]
        self._links.note_details(details)
        if not (self._running and device in self._progress.unsettled):
            stock(details)
        elif self._progress.must_end:
            self._progress.leave_for_later([device])
        else:
            self._wiring.wire(self._progress, details, stock)

    def _process(self, info: DeviceInfo) -> bool:
        """Call `process_network_devices`, and tell whether it asks for a sync."""
        sg_agent, batch = self._loop.sg_agent, self._progress.batch
        set_filters = sg_agent.setup_port_filters
        filtered = set(batch) - _having(batch, Todo.FILTER)

        def set_missing_filters(new: set[Any], updated: set[Any]) -> Any:
            result = set_filters(set(new) - filtered, set(updated) - filtered)
            self._progress.filtered = {*new, *updated}
            return result

        self._running = True
        try:
            with replaced(sg_agent, "setup_port_filters", set_missing_filters):
                return bool(self._loop.process_network_devices(info))
        finally:
            self._running = False

    def _report_all_down(self, devices: Iterable[Any], stock: Stock, is_back: bool) -> None:
        progress = (
            self._progress if self._running else Progress({}, set(), self._backlog, self._clock)
        )
        with self.rpcs:
            for group in self._groups_while_running(devices):
                for device in group:
                    if is_back:
                        LOG.info(
                            "Device %s was re-created; reporting it down first", printable(device)
                        )
                    self._unplugging.report_down(progress, device, stock, is_back)

    def _remove_filters(self, devices: set[Any]) -> None:
        """Step 7."""
        if not devices or self.stopping:
            return
        sg_agent = self._loop.sg_agent
        with self._activity.doing(f"removing the filters of [{listing(devices)}]"):
            devices -= self._links.came_since_scan()
            # Neutron would take an unknown device for a trusted one if it refiltered it.
            sg_agent.devices_to_refilter -= devices
            try:
                sg_agent.remove_devices_filter(set(devices))
            except Exception as error:
                self._progress.fail(devices, error)
                return
        ordered = list(devices)
        for start in range(0, len(ordered), _GROUP):
            if start and self._should_give_way():
                break
            group = set(ordered[start : start + _GROUP]) - self._links.came_since_scan()
            self._remove_anti_spoofing(group)

    def _remove_anti_spoofing(self, devices: set[Any]) -> None:
        try:
            with self._activity.doing(f"removing the anti-spoofing of [{listing(devices)}]"):
                self._loop.mgr.delete_arp_spoofing_protection(devices)
        except Exception as error:
            self._progress.fail(devices, error)
        else:
            self._wiring.forget(devices)
            for device in devices:
                self._backlog.done(device, Todo.REMOVE_FILTERS)

    def _groups_while_running(self, devices: Iterable[Any]) -> Iterator[list[Any]]:
        """Yield `devices` a few at a time, the most urgent first.

        If the batch must give way or stop, the rest are left for a later one.
        """
        if not self._running:
            yield list(devices)
            return
        progress, wanted = self._progress, set(devices)
        todo = [d for d in progress.batch if d in wanted and d in progress.unsettled]
        todo += wanted.difference(progress.batch)  # added by a subclass
        for start in range(0, len(todo), _GROUP):
            if progress.must_end or (start and self._should_give_way()):
                progress.leave_for_later(todo[start:])
                return
            yield todo[start : start + _GROUP]
            self.rpcs.wait(may_overlap=_GROUP)

    def _should_give_way(self) -> bool:
        # Every agent hears of every port's update, so most are not about our devices.
        updated = self._progress.current & self._loop.rpc_callbacks.updated_devices
        is_long = self._clock() - self._progress.began > _LONGEST_BATCH
        return self.stopping or self._links.read() or bool(updated) or is_long


def _having(batch: Batch, step: Todo) -> set[Any]:
    return {device for device, todo in batch.items() if step in todo}


def _as_device_info(batch: Batch, scan: Mapping[str, Any]) -> DeviceInfo:
    """Return `batch` in the form that `process_network_devices` takes, with `scan`'s other keys."""
    info = DeviceInfo(scan, added=_having(batch, Todo.ADD), updated=_having(batch, Todo.UPDATE))
    down = _having(batch, Todo.REPORT_DOWN)
    info.replugged = down & (info["added"] | info["updated"])
    info["removed"] = down - info.replugged
    return info
