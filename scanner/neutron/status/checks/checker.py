"""Runs the checks, and keeps what they last found.

`status` has them all run. Between its questions they run for the heartbeat: soon after a change
that the kernel tells of, and otherwise seldom, so that they cost an idle host next to nothing.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from scanner.core.retry import Clock
from scanner.core.text import describe, printable
from scanner.neutron.common.activity import STUCK_AFTER
from scanner.neutron.common.interfaces import StockLoop
from scanner.neutron.common.jobs import start_thread
from scanner.neutron.host.state import Network
from scanner.neutron.host.survey import Survey
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.status.checks import rulesets
from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Fails, Finding
from scanner.neutron.status.checks.overflows import Overflows
from scanner.neutron.status.checks.table import CHECKS, Round
from scanner.neutron.status.serverport import ServerPort

LOG = logging.getLogger(__name__)


class _Pace(NamedTuple):
    """The seconds from one round to the next."""

    after_a_change: float  # or while the host is at fault
    otherwise: float


_PACES = {Round.LINKS: _Pace(30, 600), Round.COUNTS: _Pace(30, 60), Round.RULES: _Pace(60, 1800)}


class Checker:
    def __init__(
        self,
        loop: StockLoop,
        survey: Survey,
        batches: Batches,
        backlog: Backlog,
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        """`wake` is called when a round on a thread of its own has ended."""
        self.is_reading_rules = False
        self.unread: list[str] = []  # the tables that the last round could not read
        self.segments: list[Network] = []  # as of the last round
        self._loop = loop
        self._survey = survey
        self._batches = batches
        self._backlog = backlog
        self._clock = clock
        self._overflows = Overflows(clock)
        self._rounds = [r for r in _PACES if survey.bridge_manager or r is Round.LINKS]
        self._found: dict[Round, list[Finding]] = {}
        self._last: dict[Round, tuple[float, object]] = {}  # when it began, and its `_changes`
        self._wake = wake
        self._in_nft: tuple[int | None, rulesets.Rulesets] | None = None  # with `others_changes`

    @property
    def has_run(self) -> bool:
        return len(self._found) == len(self._rounds)

    def findings(self) -> list[Finding]:
        """Any thread."""
        found = [finding for each in self._found.copy().values() for finding in each]
        if self.is_reading_rules and self._clock() > self._last[Round.RULES][0] + STUCK_AFTER:
            what = "the host's firewall cannot be checked: a program that lists it has hung"
            found.append(Finding("the checks", what, (), Fails.HOST, "other-rules"))
        return found

    def check(self) -> None:
        """Run what is due. The loop calls it every few seconds at the least."""
        now = self._clock()
        for each in self._rounds if self._loop.iter_num else ():
            (at, changes), pace = self._last.get(each, (-math.inf, None)), _PACES[each]
            if now >= at + pace.otherwise or (
                now >= at + pace.after_a_change
                and (changes != self._changes(each) or self._is_at_fault(each))
                and not self._backlog.has_untried_work()  # ports come first
                and not (each is Round.RULES and self._survey.has_a_busy_writer())
            ):
                self._run(each)

    def check_now(self, is_in_a_burst: bool) -> None:
        """Run them all. In a burst the firewall is large and keeps changing, so it is left out."""
        for each in self._rounds:
            if not (each is Round.RULES and is_in_a_burst):
                self._run(each)

    def against(self, server_ports: Mapping[str, ServerPort]) -> list[Finding]:
        """Compare some devices with what the server has. Any thread."""
        facts = self._facts()
        facts.server_ports = server_ports
        return _findings(Round.SERVER, facts)

    def _facts(self) -> Facts:
        return Facts(self._loop, self._survey, self._batches, self._backlog, self._overflows)

    def _changes(self, each: Round) -> object:
        """Return something that differs once that round may find something else."""
        survey, steps = self._survey, self._batches.steps
        if each is Round.RULES:
            return survey.others_changes, len(steps.ports)
        return each is Round.LINKS and (survey.links.changes, self._batches.finished)

    def _is_at_fault(self, each: Round) -> bool:
        return any(finding.fails is Fails.HOST for finding in self._found.get(each, ()))

    def _run(self, each: Round) -> None:
        if each is Round.RULES and self.is_reading_rules:
            return
        self._last[each], facts = (self._clock(), self._changes(each)), self._facts()
        if each is not Round.RULES:
            self._keep(each, _findings(each, facts))
            self.segments = vars(facts).get("segments", self.segments)  # if a check has read them
            return
        try:
            _ = facts.ports, facts.segments  # they change on this thread, so it copies them
            self.is_reading_rules = True
            start_thread(lambda: self._check_rules(facts), 0)
        except Exception as error:  # the process may have no more threads
            self.is_reading_rules = False
            self._keep(each, [_failure("other-rules", error)])

    def _check_rules(self, facts: Facts) -> None:
        try:
            for part in self._read_rules():
                facts.tables += part.tables
                facts.unread += part.unread
            self._keep(Round.RULES, _findings(Round.RULES, facts))
            self.unread = sorted(set(facts.unread))
        except Exception as error:
            self._keep(Round.RULES, [_failure("other-rules", error)])
        finally:
            self.is_reading_rules = False
            self._wake()

    def _read_rules(self) -> list[rulesets.Rulesets]:
        """What is in nft is kept until the kernel tells of a change."""
        survey, changes, known = self._survey, self._survey.others_changes, self._in_nft
        with_nft = {program for program, tables in survey.tables.items() if tables.is_nft}
        if not known or changes is None or known[0] != changes or known[1].has_failed:
            known = self._in_nft = changes, rulesets.read_nft(with_nft)
        has_filter = survey.kernel.number("/sys/module/ebtable_filter/refcnt") is not None
        return [known[1], rulesets.read_legacy(with_nft, has_filter)]

    def _keep(self, each: Round, found: list[Finding]) -> None:
        known = {finding.what for finding in self._found.get(each, ())}
        self._found[each] = found
        for finding in found:
            if finding.fails is Fails.HOST and finding.what not in known:
                LOG.warning("The host is not sound: %s", printable(finding.what))


def _findings(which: Round, facts: Facts) -> list[Finding]:
    found: list[Finding] = []
    for check in (check for check in CHECKS if check.round is which):
        try:
            found += (
                each._replace(fails=each.fails or check.fails, check=check.name)
                for each in _merged(check.find(facts))
            )
        except Exception as error:  # it must keep neither the loop nor the other checks waiting
            found.append(_failure(check.name, error))
    return found


def _merged(found: Iterable[Finding]) -> list[Finding]:
    """Make one of those that say the same of different taps."""
    by_text: dict[str, tuple[Finding, set[str]]] = {}
    for finding in found:
        by_text.setdefault(finding.what, (finding, set()))[1].update(finding.taps)
    return [finding._replace(taps=taps) for finding, taps in by_text.values()]


def _failure(check: str, error: Exception) -> Finding:
    what = f'the check "{check}" has failed: {describe(error)}'
    return Finding(f"the check {check}", what, (), Fails.HOST, check)
