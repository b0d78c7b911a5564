"""Looks at one area of the host at a time, and keeps the differences that it last found there."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

from scanner.core.ports import DEVICE_PREFIX
from scanner.core.retry import Clock
from scanner.core.text import describe, listing
from scanner.netlink.netfilter import NFT, OTHER_WRITE, Notice, Notices
from scanner.netlink.queries import Entry
from scanner.neutron.common.interfaces import BridgeManager, StockLoop
from scanner.neutron.firewall import saved
from scanner.neutron.firewall.filters import Filters
from scanner.neutron.firewall.names import EBTABLES, IPTABLES
from scanner.neutron.firewall.scene import Host
from scanner.neutron.host import kernel, wanted
from scanner.neutron.host.compare.entries import in_entries, is_tunnel_wired, of_local_ports
from scanner.neutron.host.compare.limits import in_limits
from scanner.neutron.host.compare.links import in_links
from scanner.neutron.host.compare.sets import in_sets
from scanner.neutron.host.compare.tables import in_tables
from scanner.neutron.host.history import LinkHistory
from scanner.neutron.host.state import Difference, Network, Observed, Table
from scanner.neutron.host.tables import Tables
from scanner.neutron.linuxbridge.forwarding import Forwarding
from scanner.neutron.pipeline.backlog import Backlog
from scanner.neutron.pipeline.steps import Steps

LOG = logging.getLogger(__name__)

SETS, LINKS, ENTRIES, LIMITS = "ipsets", "links", "entries", "limits"
PROGRAMS = *IPTABLES, EBTABLES
FIREWALL = SETS, *PROGRAMS
AREAS = *FIREWALL, LINKS, ENTRIES, LIMITS  # in the order of their repair: a rule needs its set

_WRITERS_PAUSE = 1.0  # seconds
_TAPS_JUMPS = Notice(EBTABLES, "nat", "PREROUTING")  # we write it ourselves as taps come and go


class BusyError(Exception):
    """Neutron is changing this area on another thread."""


class Survey:
    """It only reads. Any thread may read `found`, `networks` and `host`."""

    def __init__(
        self,
        loop: StockLoop,
        bridge_manager: BridgeManager | None,
        steps: Steps,
        filters: Filters,
        backlog: Backlog,
        clock: Clock,
    ) -> None:
        self.bridge_manager = bridge_manager
        self.found: dict[str, list[Difference]] = {
            area: [] for area in (AREAS if bridge_manager else [LINKS])
        }
        self.networks: list[Network] = []
        self.needed_links: set[str | None] = set()  # the bridges and uplinks of `networks`
        self.host: Observed | None = None
        self.kernel = kernel.Kernel()
        self.links = LinkHistory(self.kernel, loop.mgr.scanner_netns, clock)
        # Only linuxbridge's agent is sent forwarding entries.
        self.forwarding = Forwarding(loop, cast(BridgeManager, loop.mgr), self._entries_of)
        self.wanted = wanted.Wanted(loop.mgr, steps, self.kernel, bridge_manager)
        self.tables: dict[str, Tables] = {}
        # How often the nft tables have changed outside Neutron's chains, if the kernel tells us.
        self.others_changes: int | None = None
        self._notices: Notices | None = None
        self._sound_sets: object = None
        self._holes: dict[str, set[str]] = {}  # by subject, all taps that each has affected
        self._loop = loop
        self._steps = steps
        self._filters = filters
        self._backlog = backlog
        self._clock = clock
        self._writer_pauses_at = -math.inf
        if bridge_manager:
            self._listen()

    @property
    def is_firewall_behind(self) -> bool:
        """Tell whether Neutron wants rules that it has failed to write."""
        return not self._filters.is_in_force

    def filenos(self) -> list[int]:
        return [*self.links.filenos(), *([self._notices.fileno()] if self._notices else [])]

    def hear_notices(self) -> set[str]:
        """Return the programs whose tables may have changed in a way that matters."""
        changes, were_lost = self._notices.read() if self._notices else ({}, False)
        own = saved.neutrons_prefixes() if changes else ()  # macvtap has none
        others = {n for n in changes if not (n.chain or "").startswith(own)}
        if were_lost or others - {OTHER_WRITE}:
            self.others_changes = (self.others_changes or 0) + 1
        if were_lost or others - {_TAPS_JUMPS}:
            self._writer_pauses_at = self._clock() + _WRITERS_PAUSE
        changes = {notice: by for notice, by in changes.items() if notice.program != NFT}
        for tables in self.tables.values() if were_lost else ():
            tables.invalidate()
        heard = {n.program for n, by in changes.items() if self.tables[n.program].hear(n, by)}
        return set(PROGRAMS) if were_lost else heard

    def has_a_busy_writer(self) -> bool:
        """Tell whether another program has just written to any nft table.

        `iptables-save` starts again at each such write, so on a full host it may not end for long.
        """
        return self._clock() < self._writer_pauses_at

    def by_subject(self) -> dict[str, Difference]:
        """Return all that was found. Any thread."""
        return {each.subject: each for area in self.found.copy().values() for each in area}

    def look(self, area: str) -> None:
        were_open = self._taps_with_holes([area])
        self.found[area] = self._compare(area, None)
        # If a hole has closed, look at the links again: their repairs have waited for that.
        self.links.has_changed |= area in FIREWALL and not were_open <= self._taps_with_holes(
            [area]
        )
        for hole in (each for each in self.found[area] if each.is_hole and area != EBTABLES):
            self._holes.setdefault(hole.subject, set()).update(hole.taps)

    def look_again(self, area: str, difference: Difference) -> Difference | None:
        """Return what is left of one difference. Outside the firewall it looks at only its taps."""
        subject = difference.subject
        if area in FIREWALL:
            self.look(area)
        else:
            left = [d for d in self._compare(area, difference.taps) if d.subject == subject]
            self.found[area] = [d for d in self.found[area] if d.subject != subject] + left
        return next((each for each in self.found[area] if each.subject == subject), None)

    def has_a_lasting_hole(self) -> bool:
        """Tell whether iptables has one that no repair will close."""
        found = (each for program in IPTABLES for each in self.found.get(program, ()))
        return any(each.is_hole and not each.remedy for each in found)

    def take_reclosed(self) -> set[str]:
        """Return the taps whose holes have closed since the last call, but for anti-spoofing."""
        closed = self._holes.keys() - self.by_subject().keys() if self._holes else ()
        return {tap for subject in closed for tap in self._holes.pop(subject)}

    def observe(self, taps: Collection[str] | None) -> tuple[list[Network], Observed]:
        networks = self._networks_of(taps)
        host = self.links.observe(networks)
        if not self.bridge_manager:
            host = host._replace(links={**host.links, **self._loop.mgr.device_scanner.links_now()})
        if taps is None:
            self.networks, self.host = networks, host
            self.needed_links = {link for n in networks for link in (n.bridge, n.uplink)}
            self.links.forget_all_but(self.needed_links)
        return networks, host

    def lock(self, area: str) -> contextlib.AbstractContextManager[Any]:
        """Keep Neutron's other threads and agents from writing between a look and its remedy."""
        from oslo_concurrency import lockutils

        if area in IPTABLES:
            return lockutils.lock("iptables", "neutron-", external=True)  # type: ignore[no-any-return]
        if area == LIMITS:
            return self._policies_at_rest()
        return self.forwarding.lock if area == ENTRIES else contextlib.nullcontext()

    def wanted_tables(self, program: str) -> Mapping[str, Table]:
        firewall = self._filters.firewall
        if program == EBTABLES:
            return self.wanted.ebtables({*self._loop.mgr.get_all_devices(), *self._backlog})
        if not firewall or self._filters.is_starting:  # a new agent knows no rules yet
            return {}
        if firewall.iptables.iptables_apply_deferred:
            raise RuntimeError("Neutron's last update has left its rules half made")
        return self.wanted.iptables(firewall, program)

    def around_the_firewall(self) -> Host:
        """Return what connections are judged by, besides Neutron's rules."""
        host, number = self.links.observe(()), self.kernel.number
        routes_ipv6 = number("/proc/sys/net/ipv6/conf/all/forwarding")
        routed = {
            link.ifindex
            for name, link in host.links.items()
            if host.uses.get(name)
            and (routes_ipv6 or number(f"/proc/sys/net/ipv4/conf/{name}/forwarding"))
        }
        addresses = [address for each in host.addresses.values() for address in each]
        areas = self.found.keys() - {EBTABLES}
        return Host(host.links, addresses, routed, self._taps_with_holes(areas))

    def _compare(self, area: str, taps: Collection[str] | None) -> list[Difference]:
        if area in PROGRAMS:
            return self._in_tables(self.tables[area])
        if area == SETS:
            return self._in_sets()
        if area == LIMITS:
            return list(self._in_limits(taps))
        if area == LINKS:
            return in_links(*self.observe(taps), self._taps_with_holes(FIREWALL))
        return list(self._in_entries(taps))

    def _listen(self) -> None:
        with_nft, why = {program for program in PROGRAMS if saved.uses_nft(program)}, ""
        try:
            self._notices = self.kernel.listen() if with_nft else None
        except (OSError, RuntimeError) as error:
            why = f", as the agent cannot listen: {describe(error)}"
        self.others_changes = 0 if self._notices else None
        heard = with_nft if self._notices else set()
        self.tables = {p: Tables(p, p in with_nft, p in heard, self._clock) for p in PROGRAMS}
        polled = listing({*PROGRAMS, "ipsets"} - heard)
        at_once = f"The kernel tells us of changes to {listing(heard)}. " if heard else ""
        LOG.info("%sThese are looked at within 15 s: %s%s", at_once, polled, why)

    def _networks_of(self, taps: Collection[str] | None) -> list[Network]:
        networks = self.wanted.networks(self._filters.firewall)
        return [each for each in networks if taps is None or not each.taps.keys().isdisjoint(taps)]

    def _taps_with_holes(self, areas: Iterable[str]) -> set[str]:
        holes = (found for area in areas for found in self.found.get(area, ()) if found.is_hole)
        return {tap for hole in holes for tap in hole.taps}

    def _in_tables(self, tables: Tables) -> list[Difference]:
        program = tables.program
        want = self.wanted_tables(program)
        read = tables.read(want, self._writer_pauses_at)
        links = self.links.scanner.links_now().values()
        masters = {x.master for x in links if x.name.startswith(DEVICE_PREFIX)}
        uplinks = [x.name for x in links if x.master and not x.name.startswith(DEVICE_PREFIX)]
        guests = self.wanted.guests(
            None if program == EBTABLES else self._filters.firewall, uplinks
        )._replace(bridges=[x.name for x in links if x.ifindex in masters])
        if not (found := list(in_tables(program, want, read, guests))):
            tables.forget_writers()
        return found

    def _in_sets(self) -> list[Difference]:
        firewall = self._filters.firewall
        if not (firewall and firewall.ipset.ipset_sets):
            return []
        members = {name: list(addresses) for name, addresses in firewall.ipset.ipset_sets.items()}
        text = saved.save_sets(members)
        if (text, members) == self._sound_sets:  # large groups are slow to compare
            return []
        sets = wanted.sets(firewall), saved.parse_sets(text), wanted.set_users(firewall)
        found = list(in_sets(*sets))
        self._sound_sets = None if found else (text, members)
        return found

    def _in_entries(self, taps: Collection[str] | None) -> Iterator[Difference]:
        if not self._steps.l2population.is_on:
            return
        host = self.links.observe(())  # no bridge's settings matter here
        for network in self._networks_of(taps):
            if is_tunnel_wired(network, host):
                vni, found = network.segmentation_id or 0, self._entries_of(network.uplink or "")
                entries = self.forwarding.of(network.id, vni)
                ports = (self._steps.ports[tap] for tap in network.taps)
                stale = of_local_ports((p.details for p in ports if p.is_up and p.reported), found)
                stale |= self.forwarding.left_by_others(network.id, vni, found)
                stale -= entries.confirmed()
                yield from in_entries(network, entries.at_rest(), stale, found)

    def _entries_of(self, vxlan: str) -> set[Entry]:
        link = self.links.scanner.links_now([vxlan]).get(vxlan)
        return self.kernel.queries.entries(link.ifindex) if link else set()

    def _in_limits(self, taps: Collection[str] | None) -> Iterator[Difference]:
        with self._policies_at_rest() if taps is None else contextlib.nullcontext():
            limits, ports = self._steps.policies.limits(), self._steps.ports
            qdiscs = self.kernel.queries.qdiscs() if limits else {}
        for tap, link in self._loop.mgr.device_scanner.links_now(limits).items():
            # The extension applies a new policy only at the end of a port's set-up.
            if tap in ports and not ports[tap].is_given_up and tap not in self._backlog:
                yield from in_limits(tap, limits[tap], qdiscs.get(link.ifindex, {}))

    @contextlib.contextmanager
    def _policies_at_rest(self) -> Iterator[None]:
        lock = self._steps.policies.lock()
        if not lock.acquire(blocking=False):  # its holder may be waiting for the server
            raise BusyError
        try:
            yield
        finally:
            lock.release()
