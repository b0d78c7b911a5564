"""Logs each difference that no repair will mend, once."""

from __future__ import annotations

import logging

from scanner.core.retry import Clock
from scanner.core.text import printable
from scanner.core.timings import LONGEST_DELETE
from scanner.neutron.host.state import Difference
from scanner.neutron.host.survey import LINKS, Survey

LOG = logging.getLogger(__name__)


class Warnings:
    def __init__(self, survey: Survey, clock: Clock) -> None:
        self._survey = survey
        self._clock = clock
        self._known: dict[str, str] = {}  # each text, by subject
        # When to warn of a tap that seems isolated. One that is being deleted looks the same.
        self._taps_due: dict[str, float] = {}

    def due_times(self) -> list[float]:
        return list(self._taps_due.values())

    def check(self, is_repair_on: bool) -> None:
        found = self._survey.by_subject()
        left = {s: str(each) for s, each in found.items() if not (each.remedy and is_repair_on)}
        for subject, text in left.items():
            if self._known.get(subject) == text:
                continue
            if subject in found[subject].taps:
                self._taps_due[subject] = self._clock() + LONGEST_DELETE
            else:
                LOG.warning("Not repairing %s: %s", printable(subject), printable(text))
        self._known = left
        for tap in [tap for tap, at in self._taps_due.items() if at <= self._clock()]:
            del self._taps_due[tap]
            if tap in found:
                self._warn_of_tap(found[tap])

    def _warn_of_tap(self, difference: Difference) -> None:
        if self._survey.look_again(LINKS, difference):
            link = self._survey.observe(())[1].links[difference.subject]
            what = "left its bridge" if link.up else "was set down"
            name = printable(difference.subject)
            LOG.warning("Device %s %s, though its port is ACTIVE", name, what)
