"""Steps 4 and 5 of a device's life, which `batch` tells: details, wiring and the report."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from scanner.core.retry import Clock
from scanner.core.text import listing, printable
from scanner.neutron.activity import Activity
from scanner.neutron.faults import NotPluggedError
from scanner.neutron.links import LinkWatch
from scanner.neutron.linuxbridge import LinuxBridgeMixin
from scanner.neutron.patches import HeldCalls, holding_the_report, observed, replaced, skipped
from scanner.neutron.progress import Progress, Stock
from scanner.neutron.rpcs import Rpc, Rpcs

Details = Mapping[str, Any]


class WiringSteps:
    def __init__(
        self, loop: Any, links: LinkWatch, rpcs: Rpcs, activity: Activity, clock: Clock
    ) -> None:
        self._loop = loop
        self._links = links
        self._rpcs = rpcs
        self._activity = activity
        self._clock = clock
        self._seen: set[Any] = set()  # the devices that may be in the loop's `network_ports`

    def forget(self, devices: Iterable[Any]) -> None:
        self._seen.difference_update(devices)

    def fetch_group(self, progress: Progress, group: list[Any], stock: Stock) -> None:
        """`stock` fetches the details, and then comes back to `wire` for each device."""
        plugin, manager = self._loop.plugin_rpc, self._loop.mgr
        what, fetch = f"fetching the details of [{listing(group)}]", plugin.get_devices_details_list

        def fetch_and_prepare(context: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
            all_details = self._rpcs.call_in_parts(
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
                progress.fail(set(group), fetched.error, by_server=True)
                progress.cut_short = True

    def wire(self, progress: Progress, details: Details, stock: Stock) -> None:
        """Run the stock step. Where RPCs may overlap, its report is held back and queued."""
        loop, device, began, held = self._loop, details["device"], self._clock(), HeldCalls()
        with contextlib.ExitStack() as patches:
            patches.enter_context(self._activity.doing(f"wiring device {printable(device)}"))
            plug = patches.enter_context(observed(loop.mgr, "plug_interface"))
            report = patches.enter_context(observed(loop.plugin_rpc, "update_device_up"))
            if self._rpcs.most > 1:
                patches.enter_context(holding_the_report(loop, held))
            if device not in self._seen:  # its search would pass over every other port
                patches.enter_context(skipped(loop, "_clean_network_ports"))
            self._seen.add(device)
            try:
                stock(details)
            except Exception as error:
                self._fail(progress, device, error, error is report.error, began)
                return

        def settle() -> None:
            if plug.happened and not plug.result:
                self._fail(progress, device, NotPluggedError(), False, began)
            else:
                self._links.note_wired(details)
                progress.done(device, progress.batch[device])

        if held.report is None:
            settle()
        else:
            self._queue_report(progress, details, held.report, [*held.after_it, settle])

    def _queue_report(
        self,
        progress: Progress,
        details: Details,
        report: Callable[[], Any],
        after_it: list[Callable[[], Any]],
    ) -> None:
        device = details["device"]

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
                    for call in after_it:
                        call()
            except Exception as error:
                self._fail(progress, device, error, error is rpc.error, rpc.began)

        what = f"reporting the status of device {printable(device)}"
        self._rpcs.send(Rpc(what, report, finish, is_wanted, self._lane(details)))

    def _lane(self, details: Details) -> Any:
        """l2population knows a network's first port on a host by counting the ACTIVE ones.

        So a report for such a network overlaps with no call that could change its count:
        no other report for it, and no fetch of details.
        """
        uses_l2population = self._loop.agent_state["configurations"].get("l2_population")
        is_counted = uses_l2population and details.get("network_type") == "vxlan"
        return details["network_id"] if is_counted else None

    def _fail(
        self, progress: Progress, device: Any, error: Exception, by_server: bool, began: float
    ) -> None:
        if self._links.take_going([device]):
            progress.postpone(device)
        else:
            progress.fail({device}, error, by_server, began)
