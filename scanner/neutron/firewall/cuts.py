"""Cuts the connections that no rule allows, where Neutron would not know to, and names the rest.

Going through the table can take seconds, and the rules may change meanwhile. So a review has two
halves. The first runs beside the loop, and only finds suspects. The second judges those again and
cuts them while the loop waits, so that no update can come between the verdict and the cut.
[only if certain]
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from scanner.core.retry import Clock, Failure, RetryLedger, RetryPolicy
from scanner.core.text import describe
from scanner.neutron.common import root
from scanner.neutron.common.interfaces import Firewall
from scanner.neutron.common.jobs import Call, Job, Jobs
from scanner.neutron.firewall import review
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.firewall.review import Suspect
from scanner.neutron.firewall.scene import Host, scene_for, zone_of

LOG = logging.getLogger(__name__)

_RECHECK_EVERY = 60.0  # seconds, whether the connections that were left are still there
_KEY = "reviewing the connections"


class Cuts:
    """It reviews the taps in `Filters.to_review`. Each stays there until that has worked."""

    def __init__(
        self,
        filters: Filters,
        look: Callable[[], Host],
        may_cut: Callable[[], bool],
        policy: RetryPolicy,
        clock: Clock,
    ) -> None:
        self.left: list[Suspect] = []  # they live on. Any thread may read it.
        self._filters = filters
        self._look = look
        self._may_cut = may_cut
        self._clock = clock
        self._ledger: RetryLedger[str] = RetryLedger(policy, clock)
        self._put_off: set[str] = set()  # taps that were reviewed while repair was off
        self._recheck_at = 0.0
        self._is_running = False

    @property
    def failure(self) -> Failure | None:
        """Of the last review, if it has failed. Any thread."""
        return self._ledger.failures.get(_KEY)

    def due_times(self) -> list[float]:
        if self._is_running or not (self._filters.firewall and self._filters.is_in_force):
            return []
        if self.failure:
            return [self.failure.retry_at]
        if self._filters.to_review or (self._put_off and self._may_cut()):
            return [self._clock()]
        return [self._recheck_at] if self.left else []

    def recheck_soon(self) -> None:
        """Someone asks, and may just have cut one by hand."""
        self._recheck_at = min(self._recheck_at, self._clock() + 1)

    def check(self, jobs: Jobs) -> None:
        firewall = self._filters.firewall
        if firewall and any(at <= self._clock() for at in self.due_times()):
            jobs.start(_KEY, self._attempt(firewall))

    def _attempt(self, firewall: Firewall) -> Job:
        if self._may_cut():
            self._filters.queue_review(self._put_off)
            self._put_off = set()
        owed, self._filters.to_review = self._filters.to_review, {}
        self._is_running = True
        try:
            yield from self._review(firewall, owed)
        except Exception as error:
            if not self.failure:
                LOG.warning("Cannot cut the connections that no rule allows: %s", describe(error))
            self._ledger.fail(_KEY, describe(error))
            for tap, was_open in owed.items():
                self._filters.queue_review([tap], was_open)
        else:
            self._ledger.forget(_KEY)
        finally:
            self._is_running = False
            self._recheck_at = self._clock() + _RECHECK_EVERY

    def _review(self, firewall: Firewall, owed: dict[str, bool]) -> Job:
        """Review all connections of the `owed` taps, or with none only those that were left."""
        taps = set(owed) or {suspect.tap for suspect in self.left}
        keys = None if owed else [suspect.key for suspect in self.left]
        open_zones = {zone_of(tap, firewall) for tap in owed if owed[tap] and self._may_cut()}
        scene, suspects = scene_for(taps, firewall, self._look()), []
        if scene.bridges:
            found = yield Call(_KEY, partial(root.call, review.find, scene, keys, [*open_zones]))
            suspects = [Suspect(*each) for each in found]
        certain = [suspect for suspect in suspects if suspect.is_certain]
        if certain and not self._may_cut():
            self._put_off |= taps
        elif certain:
            suspects = [suspect for suspect in suspects if not suspect.is_certain]
            suspects += self._cut(firewall, taps, certain)
        self.left = [suspect for suspect in self.left if suspect.tap not in taps] + suspects

    def _cut(self, firewall: Firewall, taps: set[str], certain: list[Suspect]) -> list[Suspect]:
        """Return those that are in doubt by now."""
        if not self._filters.is_in_force:  # an update has failed meanwhile
            self._filters.queue_review(taps)
            return []
        scene = scene_for(taps, firewall, self._look())
        count, left = root.call(review.cut, scene, [suspect.key for suspect in certain])
        if count:
            LOG.warning("Cut %d connections that no rule allows", count)
        if len(certain) == review.MOST_CERTAIN:
            self._filters.queue_review(taps)
        return [Suspect(*each) for each in left]
