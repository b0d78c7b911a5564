"""Asks about what no message tells of: address groups."""

from __future__ import annotations

import logging
import random

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.neutron.catchup.reader import Reader
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.common.jobs import Job, Jobs
from scanner.neutron.firewall.filters import ADDRESS_GROUPS, Filters
from scanner.neutron.firewall.spelling import member

LOG = logging.getLogger(__name__)

# All in seconds.
_GROUPS_EVERY = 18.0


class Polls:
    def __init__(
        self,
        loop: Loop,
        filters: Filters,
        clock: Clock,
    ) -> None:
        self._loop = loop
        self._filters = filters
        self._clock = clock
        self._reader = Reader(loop)
        self._groups_at = clock() + random.uniform(0, _GROUPS_EVERY)

    def check(self, jobs: Jobs) -> None:
        """The loop calls it every few seconds at the least."""
        now = self._clock()
        if now >= self._groups_at and jobs.has_room():
            self._groups_at = now + _GROUPS_EVERY
            jobs.start("reading address groups", self._read_address_groups())

    def _read_address_groups(self) -> Job:
        if not (firewall := self._filters.firewall):
            return
        users: dict[str, set[str]] = {}
        for device, port in firewall.filtered_ports.items():
            for group in port.get(ADDRESS_GROUPS) or ():
                users.setdefault(group, set()).add(device)
        try:
            groups = yield from self._reader.pull("AddressGroup", "id", users)
        except Exception as error:
            LOG.warning("Cannot read the address groups: %s", describe(error))
            return
        for group in groups:
            addresses = {member(str(each.address)) for each in group.addresses}
            for family, known in firewall.sg_members.get(group.id, {}).items():
                fresh = {address for address in addresses if (":" in address) == (family == "IPv6")}
                if fresh != {member(address) for address, _ in known}:
                    self._loop.sg_agent.devices_to_refilter |= users[group.id]
