"""What one round of checks goes by. Each part is read once, when a check first asks for it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from scanner.netlink.queries import LinkSettings
from scanner.neutron.common.interfaces import StockLoop
from scanner.neutron.host.state import Network
from scanner.neutron.host.survey import Survey
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.steps import Port
from scanner.neutron.status.checks.overflows import Overflows
from scanner.neutron.status.checks.rulesets import Table
from scanner.neutron.status.serverport import ServerPort


class Facts:
    def __init__(
        self,
        loop: StockLoop,
        survey: Survey,
        batches: Batches,
        backlog: Backlog,
        overflows: Overflows,
    ) -> None:
        self.overflows = overflows
        self.survey = survey
        self.kernel = survey.kernel
        self.manager = survey.bridge_manager  # None under macvtap
        self.firewall = batches.filters.firewall
        self.policies = batches.steps.policies
        self.server_ports: Mapping[str, ServerPort] = {}  # by device, if they were asked for
        self.tables: list[Table] = []  # other programs' rules, in the round that reads them
        self.unread: list[str] = []  # those that are not checked, and why
        self._loop = loop
        self._steps = batches.steps
        self._backlog = backlog

    @cached_property
    def ports(self) -> dict[str, Port]:
        """By device, those that are wired and enabled."""
        ports = self._steps.ports.copy()
        return {tap: port for tap, port in ports.items() if port.is_up and not port.is_given_up}

    def is_at_rest(self, tap: str) -> bool:
        """Tell whether Neutron has finished with it."""
        return tap not in self._backlog

    @cached_property
    def segments(self) -> list[Network]:
        """Each with only its enabled ports, if it has any."""
        found = self.survey.wanted.segments(self.firewall)
        found = [n._replace(taps={t: True for t in n.taps if n.taps[t]}) for n in found]
        return [segment for segment in found if segment.taps and segment.has_segment]

    @cached_property
    def by_ifindex(self) -> dict[int | None, LinkSettings]:
        return {each.link.ifindex: each for each in self.kernel.queries.link_settings()}

    @cached_property
    def links(self) -> dict[str | None, LinkSettings]:
        return {each.link.name: each for each in self.by_ifindex.values()}

    @cached_property
    def taps(self) -> dict[str, LinkSettings]:
        """By device, the links of `ports` that are up."""
        links, known = self._loop.mgr.device_scanner.links_now(self.ports), self.by_ifindex
        found = {tap: known[link.ifindex] for tap, link in links.items() if link.ifindex in known}
        return {tap: each for tap, each in found.items() if each.link.up}
