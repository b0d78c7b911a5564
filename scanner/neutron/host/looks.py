"""Hears of changes to the host, and has the survey look at each area when its `Pace` says so."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.neutron.host.pace import Pace
from scanner.neutron.host.state import Difference
from scanner.neutron.host.survey import ENTRIES, FIREWALL, LIMITS, LINKS, BusyError, Survey
from scanner.neutron.host.tables import Tables
from scanner.neutron.pipeline.steps import Steps

LOG = logging.getLogger(__name__)

# All in seconds.
_PERIOD = 13.0  # with 2 for a full host's repair, damage that sends no notice lasts for 15
_PERIODS = {ENTRIES: 2 * _PERIOD, LIMITS: 4 * _PERIOD}  # their damage opens nothing
# A hole may come during a rest, so that of the tables is short, and on a small host next to none.
_TABLES_REST_PER_PORT, _TABLES_LONGEST_REST = 0.01, 1.5
LONGEST_TURN = 0.1  # then the ports have theirs, as the next area may take 0.3 on a full host


class Looks:
    def __init__(
        self, survey: Survey, steps: Steps, wake: Callable[[], None], clock: Clock
    ) -> None:
        self._wake = wake
        self._survey = survey
        self._steps = steps
        self._clock = clock
        self._paces = {area: Pace(_PERIODS.get(area, _PERIOD), clock) for area in survey.found}
        # Macvtap has no entries.
        self._link_paces = [self._paces[area] for area in (LINKS, ENTRIES) if area in self._paces]
        self._unseen: set[str] = set()  # the programs with a notice since their last look
        self._listed_ahead: set[str] = set()  # those whose look waits for a listing
        self._set_ups = 0
        self._has_given_way = False  # to the ports, since the notices alone took a whole turn

    def due_times(self) -> list[float]:
        return [*map(self._due_at, self._paces), *self._survey.links.due_times()]

    def is_settled(self, area: str) -> bool:
        """Tell whether nothing has changed there since the look that `survey.found` is from."""
        return not self._paces[area].has_changed

    def hear(self, but: str | None = None) -> None:
        """Take in what has changed. `but` is a program that we have just run ourselves."""
        for program in self._survey.hear_notices() - {but}:
            self._unseen.add(program)
            self._paces[program].note_change()
        links = self._survey.links
        links.read()
        # A port that is set up changes what is wanted, though in a restart it changes no link.
        has_port_come, self._set_ups = self._set_ups != self._steps.set_ups, self._steps.set_ups
        for area, has_changed in (LINKS, links.has_changed), (ENTRIES, links.has_a_tunnel_changed):
            if area in self._paces and (has_changed or has_port_come):
                self._paces[area].note_change()
        if not links.broken.isdisjoint(self._survey.needed_links):
            self._end_link_rests()
        links.has_changed = links.has_a_tunnel_changed = False
        links.broken.clear()

    def check(self) -> None:
        """Look where a look is due, the longest due first."""
        heard_from = self._clock()
        self.hear()
        began = self._clock()
        # Once only, so that no flood of notices keeps a hole open.
        self._has_given_way = began >= heard_from + LONGEST_TURN and not self._has_given_way
        if self._has_given_way:
            return
        for area in sorted(self._paces, key=self._due_at):
            if self._due_at(area) <= began and self._clock() < began + LONGEST_TURN:
                self._take_turn(area)

    def look_everywhere(self) -> Iterator[str]:
        """For `status`. It yields each area that it has looked at, so the ports can have a turn.

        What it finds may be half done, so that must settle before its repair.
        """
        for area, pace in self._paces.items():
            self.hear()
            self.look_at(area)
            if self._has_a_remedy(area) and not pace.has_changed:
                pace.note_change()
                pace.end_rest()
            yield area

    def look_at_changed_tables(self) -> None:
        """Do not wait for them to settle."""
        self.hear()
        self.look_at(*self._unseen)

    def look_at(self, *areas: str) -> None:
        """A look that fails is a difference itself, and keeps nothing else waiting."""
        found = self._survey.found
        for area in (area for area in areas if area in found):
            if (tables := self._survey.tables.get(area)) and not tables.sends_notices:
                tables.invalidate()
            self._unseen.discard(area)
            try:
                self._survey.look(area)
            except BusyError:
                self.look_later(area)
            except Exception as error:  # [unknown is unsafe]
                LOG.debug("Cannot check the %s", area, exc_info=True)
                what = f"the {area} cannot be checked: {describe(error)}"
                taps = list(self._steps.ports) if area in FIREWALL else []
                found[area] = [Difference(area, what, taps, is_hole=area in FIREWALL)]

    def look_later(self, area: str) -> None:
        self._paces[area].note_change()

    def _take_turn(self, area: str) -> None:
        pace, tables, began = self._paces[area], self._survey.tables.get(area), self._clock()
        if tables and not tables.is_whole():
            if not tables.is_followed():
                if pace.is_poll_due:
                    tables.invalidate()
            elif area not in self._listed_ahead and self._is_worth_listing(tables, pace):
                tables.list_ahead(self._wake)
                if tables.is_listing:  # the look stays due, and is put off only this once
                    self._listed_ahead.add(area)
                    return
        self._listed_ahead.discard(area)
        is_for_change = pace.begin_look()
        may_differ = is_for_change or self._survey.found[area] or self._survey.is_firewall_behind
        if tables and tables.is_whole() and not may_differ:
            return  # the kernel would have told us of a change
        self.look_at(area)
        if tables:
            if is_for_change and not self._has_a_remedy(area):
                longest = _TABLES_REST_PER_PORT * len(self._steps.ports)
                pace.rest(began, min(longest, _TABLES_LONGEST_REST))
        elif self._has_a_remedy(LINKS) or self._has_a_remedy(ENTRIES):
            self._end_link_rests()
        elif is_for_change:
            pace.rest(began, _PERIOD)

    def _is_worth_listing(self, tables: Tables, pace: Pace) -> bool:
        is_needed = pace.is_poll_due or tables.needs_a_slow_listing()
        return is_needed and not self._survey.has_a_busy_writer()

    def _due_at(self, area: str) -> float:
        is_put_off = area in self._listed_ahead and self._survey.tables[area].is_listing
        return math.inf if is_put_off else self._paces[area].due_at

    def _has_a_remedy(self, area: str) -> bool:
        return any(difference.remedy for difference in self._survey.found.get(area, ()))

    def _end_link_rests(self) -> None:
        """Damage was seen, and one repair of the links leads to the next."""
        for pace in self._link_paces:
            pace.end_rest()
