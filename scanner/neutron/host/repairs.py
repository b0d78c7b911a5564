"""Puts right what the looks have found, one difference in each pass of the loop.

A repair starts in the same pass as the look that found the damage, which is 0.25 to 0.6 s after the
kernel has told of it (see `pace`). It is in no port's queue and asks nothing of the server, so it
holds up no port, and no lost call holds it up. If it fails or is undone, only its own subject backs
off.
"""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from scanner.core.retry import Clock, RetryLedger, RetryPolicy
from scanner.core.text import describe, printable
from scanner.neutron.firewall.names import IPTABLES
from scanner.neutron.host.looks import Looks
from scanner.neutron.host.remedies import Remedies
from scanner.neutron.host.state import Action, Difference
from scanner.neutron.host.survey import FIREWALL, LINKS, SETS, BusyError, Survey

LOG = logging.getLogger(__name__)

# Both in seconds.
_LONGEST_FIREWALL_BACKOFF = 5.0
_HAS_HELD = 20.0  # then the next damage is new damage


class Repair(NamedTuple):
    at: float  # wall-clock time
    subject: str
    what: str


class _Attempt(NamedTuple):
    at: float
    difference: Difference  # what was left of it, if it failed
    error: str | None
    earlier_at: float  # of the attempt before it
    successes: int  # since the subject's repair last held


class Repairs:
    def __init__(
        self,
        survey: Survey,
        looks: Looks,
        remedies: Remedies,
        is_on: Callable[[], bool],
        policy: RetryPolicy,
        clock: Clock,
    ) -> None:
        self.counts = dict.fromkeys(survey.found, 0)
        self.latest: collections.deque[Repair] = collections.deque(maxlen=5)
        self._survey = survey
        self._looks = looks
        self._remedies = remedies
        self._is_on = is_on
        self._clock = clock
        self._ledger: RetryLedger[str] = RetryLedger(policy, clock)
        self._attempts: dict[str, _Attempt] = {}  # the last, by subject
        # The links' subjects that one look has found together. Each repair changes links, and the
        # next need not wait for that to settle.
        self._round: set[str] = set()

    @property
    def is_on(self) -> bool:
        return self._is_on()

    def due_times(self) -> list[float]:
        return [self._due_at(difference) for _, difference in self._repairable()]

    def is_one_due(self) -> bool:
        return any(self._due())

    def check(self) -> None:
        """Make at most one repair, after the looks that it depends on."""
        area, difference = next(self._due(), (None, None))
        if area in IPTABLES:
            self._looks.look_at(SETS)  # a rule needs its set, and those send no notice
        elif difference and area == LINKS and difference.subject not in self._round:
            # [as safe as before] No guest goes onto a bridge without its filters.
            self._looks.look_at(*FIREWALL, LINKS)
            self._round = {each.subject for its_area, each in self._due() if its_area == LINKS}
        if due := next(self._due(), None):
            self._repair(*due)
            self._round.discard(due[1].subject)
        self._forget_what_has_held()

    def standing(self) -> list[Difference]:
        """Return what is wrong, and what keeps going wrong. Any thread."""
        found, attempts = self._survey.by_subject(), self._attempts.copy()
        for subject, difference in found.items():
            if subject in attempts and (error := attempts[subject].error):
                found[subject] = difference._replace(advice=f"its repair fails: {error}")
            elif difference.remedy and not difference.advice:
                advice = "it is being repaired" if self.is_on else "repair is off"
                found[subject] = difference._replace(advice=advice)
        often = max(self._ledger.policy.max_attempts, 2)
        for subject, attempt in attempts.items():
            if attempt.successes >= often and not attempt.error and self.is_on:
                last = found.get(subject, attempt.difference._replace(taps=()))
                mended = "" if subject in found else "that is mended for now, but "
                found[subject] = last._replace(advice=f"{mended}something keeps undoing its repair")
        return list(found.values())

    def _repairable(self) -> Iterator[tuple[str, Difference]]:
        for area, differences in self._survey.found.items() if self.is_on else ():
            is_settled = self._looks.is_settled(area)
            for difference in differences:
                if difference.remedy and (is_settled or difference.subject in self._round):
                    yield area, difference

    def _due(self) -> Iterator[tuple[str, Difference]]:
        return (each for each in self._repairable() if self._due_at(each[1]) <= self._clock())

    def _due_at(self, difference: Difference) -> float:
        last = self._attempts.get(difference.subject)
        if last is None or (last.error and last.difference.remedy != difference.remedy):
            return difference.not_before  # new damage does not wait behind a repair that fails
        at = self._ledger.failures[difference.subject].retry_at
        if difference.is_hole and not last.error:
            # Two repairs may come together, as a slow reload writes its last table after the first.
            at = min(at, last.earlier_at + _LONGEST_FIREWALL_BACKOFF)
        elif difference.subject in FIREWALL:  # a program's rules, or all lost ipsets
            at = min(at, last.at + _LONGEST_FIREWALL_BACKOFF)
        return max(at, difference.not_before)

    def _repair(self, area: str, difference: Difference) -> None:
        """Do the actions of a remedy. [wait for others] It looks again before each."""
        left: Difference | None = difference
        done: list[Action] = []
        errors: list[str] = []
        try:
            with self._survey.lock(area):
                if (tables := self._survey.tables.get(area)) and not tables.is_whole():
                    tables.invalidate()
                while (left := self._look_again(area, difference)) and (
                    action := self._next_action(left, done)
                ):
                    if not done:
                        difference = left
                        LOG.warning("Repairing %s: %s", *map(printable, (left.subject, left.what)))
                    done.append(action)
                    errors += self._do(area, action)
        except BusyError:
            self._looks.look_later(area)
        except Exception as error:
            errors.append(describe(error))
        if done or errors:
            self._note_attempt(area, difference, left, errors)

    def _look_again(self, area: str, difference: Difference) -> Difference | None:
        if area == LINKS:  # the firewall may have been flushed since the last guest went back
            self._looks.look_at_changed_tables()
        return self._survey.look_again(area, difference)

    def _next_action(self, difference: Difference, done: Sequence[Action]) -> Action | None:
        """Another program may undo each write at once, so the same thing is not done twice."""
        tried = {(action.verb, action.target) for action in done}
        untried = (a for a in difference.remedy if (a.verb, a.target) not in tried)
        return next(untried, None) if self._clock() >= difference.not_before else None

    def _do(self, area: str, action: Action) -> list[str]:
        """Return its error, if it fails."""
        try:
            self._remedies.do(action)
        except Exception as error:
            return [describe(error)]
        finally:
            if tables := self._survey.tables.get(area):
                self._looks.hear(but=area)
                tables.invalidate()
        return []

    def _note_attempt(
        self, area: str, difference: Difference, left: Difference | None, errors: Sequence[str]
    ) -> None:
        subject, error = difference.subject, None
        # A table that differs again after a write that worked has been written by someone else.
        if left and left.remedy and (errors or area not in FIREWALL):
            error = errors[0] if errors else "the agent's log may say why"
            LOG.warning("Cannot repair %s: %s", printable(subject), error)
        else:
            self.counts[area] += 1
            self.latest.append(Repair(time.time(), subject, difference.what))
        # Until it has held, a repair that worked counts as a failure too, to slow a fight down.
        self._ledger.fail(subject, difference.what)
        last = self._attempts.get(subject)
        earlier_at, successes = (last.at, last.successes) if last else (0.0, 0)
        successes += 0 if error else 1
        self._attempts[subject] = _Attempt(
            self._clock(), left or difference, error, earlier_at, successes
        )

    def _forget_what_has_held(self) -> None:
        found = self._survey.by_subject()
        self._round &= {subject for subject in found if found[subject].remedy}
        for subject, attempt in list(self._attempts.items()):
            if subject not in found and self._clock() > attempt.at + _HAS_HELD:
                self._ledger.forget(subject)
                del self._attempts[subject]
