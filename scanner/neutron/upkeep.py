"""All that keeps a wired host right: repairs, the catch-up after a reconnect, address groups."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import cast

from scanner.core.retry import Clock
from scanner.neutron.catchup.addressgroups import AddressGroups
from scanner.neutron.catchup.messages import CatchUp
from scanner.neutron.catchup.rabbitmq import Reconnects
from scanner.neutron.common.activity import Activity
from scanner.neutron.common.interfaces import Arguments, BridgeManager, StockLoop
from scanner.neutron.common.jobs import Jobs
from scanner.neutron.firewall.cuts import Cuts
from scanner.neutron.host.compare.connections import in_connections
from scanner.neutron.host.looks import Looks
from scanner.neutron.host.remedies import Remedies
from scanner.neutron.host.repairs import Repairs
from scanner.neutron.host.state import Difference
from scanner.neutron.host.survey import Survey
from scanner.neutron.host.warnings import Warnings
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.uplinks import UplinkArrivals

LOG = logging.getLogger(__name__)

_REST_AFTER_A_FAULT = 5.0
# After a firewall update, its ports have this share of its time before the looks that it causes.
_HEAD_START, _LONGEST_HEAD_START = 0.25, 0.5
_LONGEST_SLEEP = 6.5  # seconds; nothing wakes the loop for a reconnect


class Upkeep:
    def __init__(
        self,
        loop: StockLoop,
        batches: Batches,
        activity: Activity,
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        steps, filters, backlog = batches.steps, batches.filters, batches.backlog
        bridge_manager = batches.adapter.bridge_manager
        self.survey = survey = Survey(loop, bridge_manager, steps, filters, backlog, clock)
        policy = backlog.ledger.policy

        def is_repair_on() -> bool:
            return loop._scanner_repairs

        self._looks = Looks(survey, steps, wake, clock)
        # Without bridges, no difference has a remedy.
        remedies = Remedies(cast(BridgeManager, loop.mgr), steps.policies, survey.links)
        self.repairs = Repairs(survey, self._looks, remedies, is_repair_on, policy, clock)
        self._warnings = Warnings(survey, clock)
        self._cuts = Cuts(filters, survey.around_the_firewall, is_repair_on, policy, clock)
        self.address_groups = AddressGroups(loop, filters, wake, clock)
        self.reconnects = Reconnects(loop, self.address_groups.servers)
        self.catch_up = CatchUp(loop, steps, filters, backlog, survey, clock)
        self.jobs = Jobs(activity, wake, clock)  # apart, so that a lost call holds up no port
        self.jobs.most = 1
        self._uplinks = UplinkArrivals(loop.mgr, bridge_manager)
        self._filters = filters
        self._backlog = backlog
        self._ports_jobs = batches.jobs
        self._activity = activity
        self._clock = clock
        self._rest_until = 0.0

    def filenos(self) -> list[int]:
        return self.survey.filenos() if self._clock() >= self._rest_until else []

    def due_times(self) -> list[float]:
        if self._clock() < self._rest_until:
            return [self._rest_until]
        parts = self.repairs, self._warnings, self._cuts, self.catch_up, self.jobs
        looks = max(min(self._looks.due_times()), self._head_start_ends_at())
        others = (at for part in parts for at in part.due_times())
        return [looks, *others, self._clock() + _LONGEST_SLEEP]

    def hearing(self, rpc: str, arguments: Arguments) -> AbstractContextManager[None]:
        return self.survey.forwarding.hearing(rpc, arguments)

    def check(self) -> None:
        if self._clock() < self._rest_until:
            return
        try:
            self._check()
        except Exception:  # it must never keep the loop from its ports
            LOG.exception("Cannot look for damage")
            self._rest_until = self._clock() + _REST_AFTER_A_FAULT

    def look_now(self) -> Iterator[None]:
        """Look at the whole host, one area at each step."""
        areas = self._looks.look_everywhere()
        while True:
            with self._activity.doing("looking for damage"):
                if next(areas, None) is None:
                    break
            yield
        self._cuts.recheck_soon()

    def standing(self) -> list[Difference]:
        """Return all that is wrong with the host, what affects most ports first. Any thread."""
        found = sorted(self.repairs.standing(), key=lambda difference: -len(difference.taps))
        if failure := self._cuts.failure:
            what = f"connections that no rule allows cannot be cut: {failure.error}"
            found.append(Difference("cutting", what, list(self._filters.to_review.copy())))
        return [*found, *self.catch_up.standing(), *in_connections(self._cuts.left)]

    def _head_start_ends_at(self) -> float:
        """It ends early once no port waits."""
        ended, seconds = self._filters.last_update
        end = ended + min(_HEAD_START * seconds, _LONGEST_HEAD_START)
        return end if self._clock() < end and self._backlog.has_untried_work() else 0.0

    def _check(self) -> None:
        self.jobs.take_answers()
        if self.reconnects.has_happened():
            self.survey.forwarding.note_reconnect()
            self.catch_up.note_reconnect()
        self.catch_up.check(self.jobs, self._ports_jobs)
        self.address_groups.check(self.jobs)
        with self._activity.doing("looking for damage"):
            if self._clock() >= self._head_start_ends_at():
                self._looks.check()
            else:
                self._looks.hear()
            self.repairs.check()
            self._warnings.check(self.repairs.is_on)
            is_stuck = self.survey.has_a_lasting_hole()
            self._filters.are_jumps_kept = self.repairs.is_on and not is_stuck
            self._filters.queue_review(self.survey.take_reclosed(), was_open=True)
            if not self.repairs.is_one_due():  # a hole is closed before its connections are cut
                self._cuts.check(self.jobs)
            self._looks.hear()  # a look takes in link changes, and then they do not wake the loop
        if self._uplinks.has_one_come(self.survey.links.scanner.links_now(self._uplinks.names)):
            self._backlog.note_uplink()
