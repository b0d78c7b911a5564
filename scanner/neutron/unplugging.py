"""Steps 2 and 6 of a device's life, which `batch` tells: the report that its link is gone."""

from __future__ import annotations

import functools
from typing import Any

from scanner.core.retry import Clock
from scanner.core.text import printable
from scanner.neutron import faults
from scanner.neutron.activity import Activity
from scanner.neutron.backlog import Todo
from scanner.neutron.patches import observed, replaced, skipped
from scanner.neutron.progress import Progress, Stock
from scanner.neutron.rpcs import Rpc, Rpcs


class UnpluggingSteps:
    def __init__(self, loop: Any, rpcs: Rpcs, activity: Activity, clock: Clock) -> None:
        self._loop = loop
        self._rpcs = rpcs
        self._activity = activity
        self._clock = clock

    def report_down(self, progress: Progress, device: Any, stock: Stock, is_back: bool) -> None:
        """Run the stock removal of one device, but keep its filters and anti-spoofing."""
        loop, what = self._loop, f"reporting device {printable(device)} down"

        def is_wanted() -> bool:
            if progress.must_end:
                progress.leave_for_later([device])
            return not progress.must_end

        def finish(rpc: Rpc) -> None:
            with replaced(loop.plugin_rpc, "update_device_down", lambda *_: rpc.outcome()):
                remove(rpc.began)

        def remove(began: float) -> None:
            with (
                self._activity.doing(what),
                skipped(loop.sg_agent, "remove_devices_filter"),
                skipped(loop.mgr, "delete_arp_spoofing_protection"),
                observed(loop.plugin_rpc, "update_device_down") as report,
            ):
                wants_sync = stock({device})
            # An extension that fails on the old link must not keep the new one unwired.
            only_an_extension_failed = wants_sync and report.error is None
            if device not in progress.unsettled:
                if report.error:
                    raise report.error
            elif wants_sync and not (is_back and only_an_extension_failed):
                progress.fail({device}, report.error, bool(report.error), began)
            elif is_back:
                progress.step_done(device, Todo.REPORT_DOWN)
            else:
                progress.done(device, Todo.REPORT_DOWN)

        if self._rpcs.most > 1:
            # The report is the stock removal's first step, so it can go ahead of the rest.
            # l2population needs no lane here: the last of a network's reports counts no port.
            arguments = loop.context, device, loop.agent_id, faults.this_host()
            call = functools.partial(loop.plugin_rpc.update_device_down, *arguments)
            self._rpcs.send(Rpc(what, call, finish, is_wanted))
        elif is_wanted():
            remove(self._clock())
