"""Asks about what no message tells of: address groups, and the ports behind doubted entries."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.neutron.catchup.reader import Reader, is_bound_here
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.common.jobs import Job, Jobs
from scanner.neutron.firewall.filters import ADDRESS_GROUPS, Filters
from scanner.neutron.firewall.spelling import member
from scanner.neutron.linuxbridge.forwarding import FarPort, Forwarding, NetworkEntries, find_dead
from scanner.neutron.linuxbridge.l2population import FLOODING_MAC

LOG = logging.getLogger(__name__)

# All in seconds.
_GROUPS_EVERY = 18.0
_TABLE_TAKES = 5.0  # an entry that the table names meanwhile costs no call
_RETRY_AFTER = 30.0
# To show that a host needs no flooding takes reading all of a network's ports, on every host.
_MOST_ENTRIES_TO_READ_ALL = 400
_ON_MANY_HOSTS = (
    "network:ha_router_replicated_interface",
    "network:router_ha_interface",
    "network:router_interface_distributed",
    "network:router_centralized_snat",
)


class Polls:
    def __init__(
        self,
        loop: Loop,
        filters: Filters,
        forwarding: Forwarding,
        note_dead: Callable[[], None],
        clock: Clock,
    ) -> None:
        self._loop = loop
        self._filters = filters
        self._forwarding = forwarding
        self._note_dead = note_dead
        self._clock = clock
        self._reader = Reader(loop)
        self._groups_at = clock() + random.uniform(0, _GROUPS_EVERY)

    def check(self, jobs: Jobs) -> None:
        """The loop calls it every few seconds at the least."""
        now = self._clock()
        if now >= self._groups_at and jobs.has_room():
            self._groups_at = now + _GROUPS_EVERY
            jobs.start("reading address groups", self._read_address_groups())
        if jobs or not self._loop._scanner_repairs:
            return
        for network, entries in self._forwarding.networks.copy().items():
            if entries.doubted and now >= (entries.doubted_at or now) + _TABLE_TAKES:
                jobs.start("reading far ports", self._read_far_ports(network, entries))
                return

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

    def _read_far_ports(self, network: str, entries: NetworkEntries) -> Job:
        asked, pull = set(entries.doubted), self._reader.pull
        macs, live = {entry.mac for entry in asked}, ["ACTIVE", "BUILD"]
        are_all = FLOODING_MAC in macs and len(entries.told) <= _MOST_ENTRIES_TO_READ_ALL
        try:
            if are_all:
                found = yield from pull("Port", "network_id", [network], status=live)
            else:
                macs.discard(FLOODING_MAC)
                found = yield from pull(
                    "Port", "mac_address", macs, network_id=network, status=live
                )
        except Exception as error:
            LOG.warning("Cannot read the ports of network %s: %s", network, describe(error))
            entries.doubted_at = self._clock() + _RETRY_AFTER
            return
        ports = [
            FarPort(
                mac=str(port.mac_address).lower(),
                addresses={str(fixed.ip_address) for fixed in port.fixed_ips},
                is_here=is_bound_here(port),
                is_on_many_hosts=port.device_owner in _ON_MANY_HOSTS,
            )
            for port in found
        ]
        with self._forwarding.lock:
            doubted, told = asked & entries.doubted, set(entries.told.values())
            entries.settle(asked, find_dead(doubted, told, ports, are_all))
        self._note_dead()
