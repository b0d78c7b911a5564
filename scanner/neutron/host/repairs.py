"""Decides when to look at the host, and how often the same difference is put right.

A repair is in no port's queue and asks nothing of the server. So it holds up no port, no lost call
holds it up, and only its own subject backs off when it fails.
"""

from __future__ import annotations

import collections
import logging
import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from scanner.core.retry import Clock, RetryLedger, RetryPolicy
from scanner.core.text import describe, printable
from scanner.neutron.common.interfaces import BridgeManager, StockLoop
from scanner.neutron.firewall import applies
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.firewall.names import EBTABLES, IPTABLES
from scanner.neutron.host.remedies import Remedies
from scanner.neutron.host.state import Action, Difference
from scanner.neutron.host.survey import ENTRIES, FIREWALL, LIMITS, LINKS, SETS, BusyError, Survey
from scanner.neutron.pipeline.steps import Steps

LOG = logging.getLogger(__name__)

# All in seconds.
_LOOK_EVERY = 13.0  # a full host takes up to 2 more to restore
_SLOW_AREAS = {ENTRIES: 2 * _LOOK_EVERY, LIMITS: 4 * _LOOK_EVERY}
_LINK_AREAS = LINKS, ENTRIES
_LINKS_SETTLE = 0.3  # for whatever changes a link to finish
_PORTS_SETTLE = 2.0  # for a port that has been fetched to be wired
# A script that flushes the tables and then deletes their chains would fail if we came between.
_QUIET, _LONGEST_SETTLE = 0.25, 0.6
_REST_PER_PORT, _LONGEST_REST = 0.01, 1.5  # after a look at tables that were whole
_REST_FACTOR = 50  # times what a look at links or entries took, if it found nothing to repair
# However often something undoes the repair, a hole is closed twice in this time. A slow reload
# writes its last table after our first repair.
_LONGEST_HOLE = 5.0
_HAS_HELD = 20.0  # then the next damage is new damage
_TRY_AGAIN = 0.1
_LONGEST_LOOKS = 0.5  # then the ports have their turn before the next area


class Repair(NamedTuple):
    at: float  # wall-clock time
    subject: str
    what: str


class _Attempt(NamedTuple):
    at: float
    difference: Difference  # what was left of it, if it failed
    error: str | None
    earlier_at: float  # of the attempt before it


class Repairs:
    def __init__(
        self,
        loop: StockLoop,
        survey: Survey,
        steps: Steps,
        filters: Filters,
        policy: RetryPolicy,
        clock: Clock,
    ) -> None:
        self.counts = dict.fromkeys(survey.found, 0)
        self.latest: collections.deque[Repair] = collections.deque(maxlen=5)
        self._loop = loop
        self._survey = survey
        self._steps = steps
        self._filters = filters
        self._clock = clock
        # Without bridges, no difference has a remedy.
        self._remedies = Remedies(cast(BridgeManager, loop.mgr), steps.policies, survey.links)
        self._ledger: RetryLedger[str] = RetryLedger(policy, clock)
        self._attempts: dict[str, _Attempt] = {}
        self._logged: dict[str, str] = {}
        self._holes: dict[str, Difference] = {}
        self._polls = dict.fromkeys(survey.found, clock() + _LOOK_EVERY)
        self._woken = dict.fromkeys(survey.found, math.inf)  # when the look for a change is due
        self._first_notices: dict[str, float] = {}
        self._rests: dict[str, float] = {}
        self._unseen: set[str] = set()  # the programs with a notice since their last look
        self._port_count = 0
        self._is_firewall_checked = False  # since the links were last looked at

    @property
    def is_on(self) -> bool:
        return bool(self._loop._scanner_repairs)

    def due_times(self) -> list[float]:
        retries = [self._retry_at(difference) for _, difference in self._repairable()]
        return [
            *self._polls.values(),
            *self._woken.values(),
            *self._survey.links.due_times(),
            *retries,
        ]

    def check(self) -> None:
        """Look where a look is due, the longest due first, and make at most one repair."""
        if firewall := self._filters.firewall:
            applies.watch(firewall.iptables, lambda: self._check_flows(firewall.filtered_ports))
        self._hear()
        now = self._clock()
        look_at = {area: min(at, self._woken[area]) for area, at in self._polls.items()}
        for area in sorted(look_at, key=look_at.__getitem__):
            if look_at[area] <= now and self._clock() < now + _LONGEST_LOOKS:
                self._look_in_turn(area, now)
        if due := self._next_repair(now):
            if due[0] == LINKS and not self._is_firewall_checked:
                self._look_at(*FIREWALL, LINKS)  # no guest goes onto a bridge without its filters
                self._is_firewall_checked = True
            elif due[0] in IPTABLES:
                self._look_at(SETS)  # a rule needs its set, and those send no notice
            if due := self._next_repair(self._clock()):
                self._repair(*due)
        self._hear()  # a look takes in link changes, and then they no longer wake the loop
        self._take_stock()

    def is_one_due(self) -> bool:
        return self._next_repair(self._clock()) is not None

    def look_now(self) -> None:
        """Bring `standing` up to date. It brings no repair forward by more than a settle."""
        self._hear()
        for area in self._polls:
            self._look_at(area)
            if any(difference.remedy for difference in self._survey.found[area]):
                self._wake_for(area, self._clock() + _LINKS_SETTLE)

    def look_soon(self, area: str) -> None:
        self._wake_for(area, self._clock())

    def standing(self) -> list[Difference]:
        """Return what is wrong, and what keeps going wrong. Any thread."""
        found = {d.subject: d for area in self._survey.found.copy().values() for d in area}
        attempts, undone = self._attempts.copy(), self._ledger.parked()
        for subject, difference in found.items():
            if subject in attempts and (error := attempts[subject].error):
                found[subject] = difference._replace(advice=f"its repair fails: {error}")
            elif difference.remedy and not difference.advice:
                advice = "it is being repaired" if self.is_on else "repair is off"
                found[subject] = difference._replace(advice=advice)
        for subject in undone.keys() & attempts.keys():
            if not attempts[subject].error and self.is_on:
                last = found.get(subject, attempts[subject].difference._replace(taps=()))
                found[subject] = last._replace(advice="something keeps undoing its repair")
        return list(found.values())

    def _hear(self, but: str | None = None) -> None:
        now, links = self._clock(), self._survey.links
        for program in self._survey.hear_notices() - {but}:
            self._unseen.add(program)
            first = self._first_notices.setdefault(program, now)
            at = min(now + _QUIET, first + _LONGEST_SETTLE)
            self._woken[program] = max(at, self._rests.get(program, 0.0))
        links.read()
        if not links.broken.isdisjoint(self._survey.needed_links):
            self._end_rests()
        if links.has_changed:
            self._wake_after_rest(LINKS, now + _LINKS_SETTLE)
        if links.has_a_tunnel_changed:
            self._wake_after_rest(ENTRIES, now + _LINKS_SETTLE)
        if self._port_count != len(self._steps.ports):  # a restart changes no link
            self._port_count = len(self._steps.ports)
            for area in _LINK_AREAS:
                self._wake_after_rest(area, now + _PORTS_SETTLE)
        links.has_changed = links.has_a_tunnel_changed = False
        links.broken.clear()

    def _wake_after_rest(self, area: str, at: float) -> None:
        """In a burst each port changes a link, and a look takes in every network."""
        self._wake_for(area, max(at, self._rests.get(area, 0.0)))

    def _end_rests(self) -> None:
        """A rest is only for a host that seems sound."""
        for area in _LINK_AREAS:
            if self._rests.pop(area, None) and self._woken[area] < math.inf:
                self._wake_for(area, self._clock() + _LINKS_SETTLE)

    def _wake_for(self, area: str, at: float) -> None:
        if area in self._woken:
            self._woken[area] = min(self._woken[area], at)

    def _look_in_turn(self, area: str, now: float) -> None:
        tables, is_woken = self._survey.tables.get(area), now >= self._woken[area]
        if is_woken:
            self._woken[area] = math.inf
            self._first_notices.pop(area, None)
        if now >= self._polls[area]:
            self._polls[area] = now + _SLOW_AREAS.get(area, _LOOK_EVERY)
            if tables and not tables.is_whole():
                tables.doubt()
            elif tables and not (is_woken or self._survey.found[area]):
                return
        began = self._clock()
        self._look_at(area)
        self._is_firewall_checked &= area != LINKS
        if tables and is_woken and not self._survey.found[area]:
            rest = min(_REST_PER_PORT * len(self._steps.ports), _LONGEST_REST)
            self._rests[area] = now + rest
        elif area in _LINK_AREAS:
            if any(d.remedy for each in _LINK_AREAS for d in self._survey.found.get(each, ())):
                self._end_rests()
            elif is_woken:
                self._rests[area] = now + _REST_FACTOR * (self._clock() - began)

    def _look_at(self, *areas: str) -> None:
        found = self._survey.found
        for area in (area for area in areas if area in found):
            if (tables := self._survey.tables.get(area)) and not tables.sends_notices:
                tables.doubt()
            self._unseen.discard(area)
            try:
                self._survey.look(area)
            except BusyError:
                self._wake_for(area, self._clock() + (1.0 if area == LIMITS else _TRY_AGAIN))
            except Exception as error:  # it must keep neither the ports nor the other areas waiting
                what = f"the {area} cannot be checked: {describe(error)}"
                LOG.debug("Cannot check the %s", area, exc_info=True)
                taps = list(self._steps.ports) if area in FIREWALL else []
                found[area] = [Difference(area, what, taps, is_hole=area in FIREWALL)]

    def _repairable(self) -> list[tuple[str, Difference]]:
        """Leave out the areas that something is still changing."""
        found = self._survey.found if self.is_on else {}
        areas = (a for a in found if self._woken[a] == math.inf or self._is_settled_enough(a))
        return [(area, each) for area in areas for each in found[area] if each.remedy]

    def _is_settled_enough(self, area: str) -> bool:
        """Our own repairs change links too, and many may be waiting."""
        return area == LINKS and self._is_firewall_checked

    def _next_repair(self, now: float) -> tuple[str, Difference] | None:
        return next((due for due in self._repairable() if self._retry_at(due[1]) <= now), None)

    def _retry_at(self, difference: Difference) -> float:
        return max(difference.not_before, self._backoff_ends_at(difference))

    def _backoff_ends_at(self, difference: Difference) -> float:
        last = self._attempts.get(difference.subject)
        if last is None or (last.error and last.difference.remedy != difference.remedy):
            return 0.0  # new damage does not wait behind a repair that fails
        at = self._ledger.failures[difference.subject].retry_at
        if difference.is_hole and not last.error:
            return min(at, last.earlier_at + _LONGEST_HOLE)
        # A script that is still flushing can make a write of the tables fail once.
        return min(at, last.at + _LONGEST_HOLE) if difference.subject in FIREWALL else at

    def _repair(self, area: str, difference: Difference) -> None:
        subject, errors = difference.subject, []
        left: Difference | None = difference
        done: list[Action] = []
        try:
            with self._survey.lock(area):
                if (tables := self._survey.tables.get(area)) and not tables.is_whole():
                    tables.doubt()
                # It looks again before each action: whoever did this may not have finished.
                while (left := self._look_again(area, difference)) and (
                    action := left.not_before <= self._clock() and _untried(left, done)
                ):
                    if not done:
                        difference = left
                        LOG.warning("Repairing %s: %s", printable(subject), printable(left.what))
                    done.append(action)
                    try:
                        self._remedies.do(action)
                    except Exception as error:
                        errors.append(describe(error))
                    if tables:
                        self._hear(but=area)
                        tables.doubt()
        except BusyError:
            self._wake_for(area, self._clock() + _TRY_AGAIN)
        except Exception as error:
            errors.append(describe(error))
        others = [each for each in self._survey.found[area] if each.subject != subject]
        self._survey.found[area] = others + ([left] if left else [])
        if done or errors:
            self._note_attempt(area, difference, left, errors)

    def _look_again(self, area: str, difference: Difference) -> Difference | None:
        if area == LINKS:  # the firewall may have been flushed since the last guest went back
            self._hear()
            self._look_at(*self._unseen)
        found = self._survey.look(area, difference.taps)
        return next((each for each in found if each.subject == difference.subject), None)

    def _note_attempt(
        self, area: str, difference: Difference, left: Difference | None, errors: Sequence[str]
    ) -> None:
        subject, error = difference.subject, None
        if left and left.remedy and (errors or area not in FIREWALL):
            error = errors[0] if errors else "the agent's log may say why"
            LOG.warning("Cannot repair %s: %s", printable(subject), error)
        else:
            self.counts[area] += 1
            self.latest.append(Repair(time.time(), subject, difference.what))
        self._ledger.fail(subject, difference.what)
        earlier_at = self._attempts[subject].at if subject in self._attempts else 0.0
        self._attempts[subject] = _Attempt(self._clock(), left or difference, error, earlier_at)
        self._holes.update({subject: difference} if difference.is_hole else {})

    def _take_stock(self) -> None:
        """Log what is left, forget what has held, and follow up the holes that have closed."""
        found = {d.subject: d for area in self._survey.found.values() for d in area}
        left = {subject: str(d) for subject, d in found.items() if not (d.remedy and self.is_on)}
        for subject, text in left.items():
            # The pipeline logs a tap that was isolated, once it is sure that no delete follows.
            if self._logged.get(subject) != text and subject not in found[subject].taps:
                LOG.warning("Not repairing %s: %s", printable(subject), printable(text))
        self._logged = left
        for subject, attempt in list(self._attempts.items()):
            if subject not in found and self._clock() > attempt.at + _HAS_HELD:
                self._ledger.forget(subject)
                del self._attempts[subject]
        holes = {subject: each for subject, each in found.items() if each.is_hole}
        for subject in self._holes.keys() - holes.keys():
            self.look_soon(LINKS)
            if subject != EBTABLES:
                self._check_flows(self._holes[subject].taps)
        self._holes = holes

    def _check_flows(self, taps: Iterable[str]) -> None:
        self._filters.review(taps, was_open=True)


def _untried(difference: Difference, done: Sequence[Action]) -> Action | None:
    """Another program may undo each write at once, so the same thing is not done twice."""
    tried = {(action.verb, action.target) for action in done}
    return next((a for a in difference.remedy if (a.verb, a.target) not in tried), None)
