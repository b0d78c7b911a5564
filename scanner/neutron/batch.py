"""Takes one batch through Neutron's own steps, and settles each device's outcome.

A device's life, from the scan that finds it to ACTIVE and back:

1. A scan puts it in the backlog, and the backlog puts it in a batch.
2. If its link was re-created, the old one is reported down first, and the agent's
   extensions forget it. Its filters stay on. (`report_replugged`)
3. Neutron sets the filters of the whole batch in one go. Devices that must wait for
   a later batch get theirs right after the first one. (`set_filters`)
4. Neutron fetches the details of a few devices at a time, which sets their ports
   to BUILD. A device that is being deleted is left out, since BUILD -> DOWN would
   hide its unplug from Nova. The group gets its anti-spoofing. (`fetch_and_wire`)
5. For each device in turn, Neutron wires it and reports it up. Its port is now
   ACTIVE, and the agent's extensions hear of it. (`wire`)
6. When its link goes, it is reported down at once. (`report_removed`)
7. When it has stayed away for some seconds, its filters and anti-spoofing go.

So a rebuild takes one of two paths. If the tap is back within one scan, step 2 reports
it down. If not, step 6 does, and its return cancels step 7 and starts again at step 3.

The loop does not wait for each report: `rpcs` keeps a few in flight. A device's next
step follows when its own report is answered, and each step of the batch ends only
when all its reports are. So the calls about one port keep their order.

Between two groups of devices, the batch gives way if there is fresh work. Whatever
has not worked stays in the backlog, and `faults` decides what each failure costs.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from scanner.core.diff import DeviceInfo
from scanner.core.retry import Clock
from scanner.core.text import listing, printable
from scanner.neutron import faults, patches
from scanner.neutron.activity import Activity
from scanner.neutron.backlog import Backlog, Batch, Todo
from scanner.neutron.faults import Faults, NotPluggedError
from scanner.neutron.links import LinkWatch
from scanner.neutron.linuxbridge import LinuxBridgeMixin
from scanner.neutron.patches import observed, replaced, skipped
from scanner.neutron.progress import Progress
from scanner.neutron.rpcs import Rpc, Rpcs

LOG = logging.getLogger(__name__)

Stock = Callable[[Any], Any]  # one of Neutron's own methods, bound to the loop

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
        self._listed: set[Any] = set()  # the devices that may be in the loop's `network_ports`

    def run(self, batch: Batch, scan: Mapping[str, Any]) -> bool:
        """Process `batch` and any pending refilter. Return False if there is an outage."""
        progress = Progress(batch, set(scan["current"]), self._backlog, self._clock)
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
            lost = (refilters & progress.current) - unsettled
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

        Return `info` without the devices that are still to be reported.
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
        """Step 4. `stock` fetches the details, and comes back to `wire` for each device."""
        if not self._running:
            return stock(devices)
        with self.rpcs:
            for group in self._groups_while_running(devices):
                going = self._links.take_going(group)
                for device in going:
                    self._progress.postpone(device)
                if group := [device for device in group if device not in going]:
                    self._fetch_and_wire_group(group, stock)
        return False

    def wire(self, details: Mapping[str, Any], stock: Stock) -> None:
        """Step 5."""
        device = details["device"]
        self._links.note_details(details)
        if not self._is_unsettled(device):
            stock(details)
        elif self.stopping or self._progress.cut_short:
            self._progress.leave_for_later([device])
        else:
            self._wire_or_fail(device, details, stock)

    def _process(self, info: DeviceInfo) -> bool:
        """Call `process_network_devices`, and tell whether it asks for a sync."""
        sg_agent, batch = self._loop.sg_agent, self._progress.batch
        set_filters = sg_agent.setup_port_filters
        filtered = set(batch) - _having(batch, Todo.FILTER)

        def set_missing_filters(new: set[Any], updated: set[Any]) -> Any:
            return set_filters(set(new) - filtered, set(updated) - filtered)

        self._running = True
        try:
            with replaced(sg_agent, "setup_port_filters", set_missing_filters):
                return bool(self._loop.process_network_devices(info))
        finally:
            self._running = False

    def _fetch_and_wire_group(self, group: list[Any], stock: Stock) -> None:
        plugin, manager = self._loop.plugin_rpc, self._loop.mgr
        what, fetch = f"fetching the details of [{listing(group)}]", plugin.get_devices_details_list

        def fetch_and_prepare(context: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
            all_details = self.rpcs.call_in_parts(
                what, lambda part: fetch(context, part, *args, **kwargs), devices
            )
            if isinstance(manager, LinuxBridgeMixin):
                with self._activity.doing(f"the anti-spoofing of [{listing(group)}]"):
                    manager.prepare_anti_spoofing(all_details)
            return all_details

        with (
            self._activity.doing(what),
            replaced(plugin, "get_devices_details_list", fetch_and_prepare),
            observed(plugin, "get_devices_details_list") as fetched,
        ):
            if stock(group):
                self._progress.fail(set(group), fetched.error, by_server=True)
                self._progress.cut_short = True

    def _wire_or_fail(self, device: Any, details: Mapping[str, Any], stock: Stock) -> None:
        loop, began = self._loop, self._clock()
        held: list[Callable[[], Any]] = []  # the report, and what the stock step does after it
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._activity.doing(f"wiring device {printable(device)}"))
            plug = stack.enter_context(observed(loop.mgr, "plug_interface"))
            if self.rpcs.most > 1:
                stack.enter_context(patches.held_from_the_up_report(loop, held))
            if device not in self._listed:  # its search would pass over every other port
                stack.enter_context(skipped(loop, "_clean_network_ports"))
            report = stack.enter_context(observed(loop.plugin_rpc, "update_device_up"))
            self._listed.add(device)
            try:
                stock(details)
                if plug.happened and not plug.result:
                    raise NotPluggedError
            except Exception as error:
                self._fail_unless_going(device, error, error is report.error, began)
                return
        if held:
            self._report_up(details, held[0], held[1:])
        else:
            self._note_wired(details)

    def _report_up(
        self, details: Mapping[str, Any], report: Callable[[], Any], rest: list[Callable[[], Any]]
    ) -> None:
        device, progress = details["device"], self._progress

        def is_wanted() -> bool:
            if progress.cut_short:
                progress.leave_for_later([device])
            elif self._links.take_going([device]):
                progress.postpone(device)
            return device in progress.unsettled

        def finish(rpc: Rpc) -> None:
            try:
                rpc.outcome()
                with self._activity.doing(f"the extensions of device {printable(device)}"):
                    for call in rest:
                        call()
            except Exception as error:
                self._fail_unless_going(device, error, error is rpc.error, rpc.began)
            else:
                self._note_wired(details)

        # l2population knows a network's first and last port on a host by counting the
        # ACTIVE ones. So such a report goes with no other call that could change that count.
        uses_l2population = self._loop.agent_state["configurations"].get("l2_population")
        is_counted = uses_l2population and details.get("network_type") == "vxlan"
        lane = details["network_id"] if is_counted else None
        self.rpcs.send(
            Rpc(f"reporting device {printable(device)} up", report, finish, is_wanted, lane)
        )

    def _note_wired(self, details: Mapping[str, Any]) -> None:
        self._links.note_wired(details)
        self._progress.done(details["device"], self._progress.batch[details["device"]])

    def _fail_unless_going(
        self, device: Any, error: Exception, by_server: bool, began: float
    ) -> None:
        if self._links.take_going([device]):
            self._progress.postpone(device)
        else:
            self._progress.fail({device}, error, by_server, began)

    def _report_all_down(self, devices: Iterable[Any], stock: Stock, is_back: bool) -> None:
        with self.rpcs:
            for group in self._groups_while_running(devices):
                for device in group:
                    self._report_down(device, stock, is_back)

    def _report_down(self, device: Any, stock: Stock, is_back: bool) -> None:
        loop, progress = self._loop, self._progress
        if is_back:
            LOG.info("Device %s was re-created; reporting it down first", printable(device))

        def is_wanted() -> bool:
            if self._running and (self.stopping or progress.cut_short):
                progress.leave_for_later([device])
                return False
            return True

        def finish(rpc: Rpc) -> None:
            with replaced(loop.plugin_rpc, "update_device_down", lambda *_: rpc.outcome()):
                self._remove_but_for_filters(device, stock, is_back, rpc.began)

        if self._running and self.rpcs.most > 1:
            # The report is the stock removal's first step, so it can go ahead of the rest.
            arguments = loop.context, device, loop.agent_id, faults.this_host()
            report = partial(loop.plugin_rpc.update_device_down, *arguments)
            what = f"reporting device {printable(device)} down"
            self.rpcs.send(Rpc(what, report, finish, is_wanted))
        elif is_wanted():
            self._remove_but_for_filters(device, stock, is_back, self._clock())

    def _remove_but_for_filters(
        self, device: Any, stock: Stock, is_back: bool, began: float
    ) -> None:
        with (
            self._activity.doing(f"reporting device {printable(device)} down"),
            skipped(self._loop.sg_agent, "remove_devices_filter"),
            skipped(self._loop.mgr, "delete_arp_spoofing_protection"),
            observed(self._loop.plugin_rpc, "update_device_down") as report,
        ):
            wants_sync = stock({device})
        self._listed.discard(device)
        # An extension that fails on the old link must not keep the new one unwired.
        only_an_extension_failed = wants_sync and report.error is None
        if not self._is_unsettled(device):
            if report.error:
                raise report.error
        elif wants_sync and not (is_back and only_an_extension_failed):
            self._progress.fail({device}, report.error, bool(report.error), began)
        elif is_back:
            self._backlog.done(device, Todo.REPORT_DOWN)
        else:
            self._progress.done(device, Todo.REPORT_DOWN)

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
            if self.stopping or progress.cut_short or (start and self._should_give_way()):
                progress.leave_for_later(todo[start:])
                return
            yield todo[start : start + _GROUP]
            self.rpcs.wait(but=_GROUP)  # this group's reports may overlap with the next group

    def _should_give_way(self) -> bool:
        # Every agent hears of every port's update, so most are not about our devices.
        updated = self._progress.current & self._loop.rpc_callbacks.updated_devices
        is_long = self._clock() - self._progress.began > _LONGEST_BATCH
        return self.stopping or self._links.read() or bool(updated) or is_long

    def _is_unsettled(self, device: Any) -> bool:
        return self._running and device in self._progress.unsettled


def _having(batch: Batch, step: Todo) -> set[Any]:
    return {device for device, todo in batch.items() if step in todo}


def _as_device_info(batch: Batch, scan: Mapping[str, Any]) -> DeviceInfo:
    """Return `batch` in the form that `process_network_devices` takes, with `scan`'s other keys."""
    info = DeviceInfo(scan, added=_having(batch, Todo.ADD), updated=_having(batch, Todo.UPDATE))
    down = _having(batch, Todo.REPORT_DOWN)
    info.replugged = down & (info["added"] | info["updated"])
    info["removed"] = down - info.replugged
    return info
