"""Keeps a copy of the firewall's tables, and reads again what the kernel says has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.netlink.netfilter import Notice
from scanner.neutron.common.jobs import start_thread
from scanner.neutron.firewall import saved
from scanner.neutron.firewall.names import EBTABLES
from scanner.neutron.firewall.spelling import target
from scanner.neutron.host.compare.chains import await_deletion
from scanner.neutron.host.compare.others import DROPS, reachable
from scanner.neutron.host.state import Found, Table

_QUICK_LISTING, _LONGEST_LISTING_AHEAD = 0.1, 2  # seconds
# Seconds, on the loop. A writer may begin at any time, and after 30 the agent counts as hung.
_LONGEST_NFT_LISTING, _LONGEST_BESIDE_A_WRITER = 20, 5
_FEW_CHAINS = 10  # more take about as long to list as all do
# [wait for others] A script may pause for 2 s between its flush and its `-X`, which would fail
# after a repair.
_SCRIPTS_PAUSE = 2.4

_Listing = tuple[saved.Tables, dict[str, str]]


class Tables:
    """Those of one program."""

    def __init__(self, program: str, is_nft: bool, sends_notices: bool, clock: Clock) -> None:
        self.program = program
        self.is_nft = is_nft
        self.sends_notices = sends_notices
        self._found: saved.Tables = {}
        self._unreadable: dict[str, str] = {}
        self._writers: dict[tuple[str, str | None], str] = {}
        self._is_outdated = True
        self._changed: dict[str, set[str]] = {}  # by table
        self._is_patched = False
        self.is_listing = False
        self._ahead: list[_Listing] | None = None  # what that gives; None again after a change
        self._listing_took = 0.0
        self._wanted: Mapping[str, Table] = {}
        self._watched: dict[str, set[str]] = {}
        # By table: when Neutron's chains were last written, and since when some stand empty.
        self._written_at: dict[str, float] = {}
        self._flushed_at: dict[str, float] = {}
        self._have_dropped: dict[str, set[str]] = {}  # by table
        self._clock = clock

    def hear(self, notice: Notice, writer: str | None) -> bool:
        """Tell whether the change may bear on Neutron's rules."""
        table, chain = notice.table, notice.chain
        if table not in self._wanted:
            return not self._wanted  # the first port's rules may just have come
        self._ahead = None
        if chain is None:
            self._is_outdated = True
        else:
            self._changed.setdefault(table, set()).add(chain)
        if chain and chain.startswith(self._wanted[table].prefixes):
            self._written_at[table] = self._clock()
        matters = chain is None or self._is_watched(table, chain)
        if matters and writer:
            self._writers[table, chain] = self._writers[table, None] = writer
        return matters

    def invalidate(self) -> None:
        """Have the next `read` read it all."""
        self._is_outdated, self._ahead = True, None

    def needs_a_slow_listing(self) -> bool:
        """Tell whether the next `read` would keep the loop waiting, as on a full host."""
        own = (
            chain.startswith(self._wanted[table].prefixes)
            for table, chains in self._changed.items()
            if table in self._wanted
            for chain in chains
        )
        return self._listing_took > _QUICK_LISTING and (self._is_outdated or any(own))

    def list_ahead(self, wake: Callable[[], None]) -> None:
        """List it all on a thread, for the next `read` to take unless a notice comes first.

        It is tried once after each change. If it fails, the notices keep the copy true anyway.
        """

        def run() -> None:
            try:
                with contextlib.suppress(RuntimeError, OSError):
                    ahead.append(self._list(_LONGEST_LISTING_AHEAD))
            finally:
                self.is_listing = False
                wake()

        if self._wanted and self._ahead is None and not self.is_listing:
            ahead: list[_Listing] = []
            self._ahead, self.is_listing = ahead, True
            try:
                start_thread(run, 0)
            except RuntimeError:  # the process may have no more threads
                self.is_listing = False

    def is_followed(self) -> bool:
        """Tell whether the notices keep the copy true in the chains that matter."""
        return self.sends_notices and not self._unreadable

    def is_whole(self) -> bool:
        """Tell whether the copy is of one instant, and known to be true in every chain."""
        return self.is_followed() and not (self._is_outdated or self._changed or self._is_patched)

    def forget_writers(self) -> None:
        self._writers = {}

    def read(self, wanted: Mapping[str, Table], writer_pauses_at: float) -> Found:
        """Beside another program's writes a listing may never end, so it is then given up."""
        has_other_tables, self._wanted = wanted.keys() != self._wanted.keys(), wanted
        if self._ahead:
            self._take(*self._ahead.pop())
        self._is_outdated |= has_other_tables
        if wanted and (self._is_outdated or not all(map(self._patch, list(self._changed)))):
            may_not_end = self.is_nft and self._clock() < writer_pauses_at + self._listing_took
            seconds = _LONGEST_BESIDE_A_WRITER if may_not_end else _LONGEST_NFT_LISTING
            try:
                self._take(*self._list(seconds if self.is_nft else None))
            except (RuntimeError, OSError) as error:
                beside = ", while another program was writing to nftables" if may_not_end else ""
                self._take({}, dict.fromkeys(wanted, describe(error) + beside))
        return Found(self._found, self._unreadable, self._writers, self._spared_until())

    def _list(self, seconds: int | None) -> _Listing:
        began = self._clock()
        listing = saved.read_tables(self.program, self.is_nft, seconds)
        self._listing_took = self._clock() - began
        return listing

    def _take(self, found: saved.Tables, unreadable: dict[str, str]) -> None:
        self._is_outdated, self._changed, self._is_patched = False, {}, False
        self._found, self._unreadable = found, unreadable
        for table in self._wanted:
            self._watch(table)

    def _spared_until(self) -> dict[str, float]:
        now, written_at, self._written_at = self._clock(), self._written_at, {}
        self._flushed_at = {
            name: written_at.get(name) or self._flushed_at.get(name, now)
            for name, table in self._wanted.items()
            if name in self._found and await_deletion(table, self._found[name])
        }
        ends = {name: at + _SCRIPTS_PAUSE for name, at in self._flushed_at.items()}
        return {name: end for name, end in ends.items() if end > now}

    def _patch(self, table: str) -> bool:
        """List only the changed chains that matter, and tell whether that worked."""
        changed = self._changed[table]
        while few := {chain for chain in changed if self._is_watched(table, chain)}:
            if self.program == EBTABLES or len(few) > _FEW_CHAINS:
                return False
            if (listed := saved.read_chains(self.program, table, few)) is None:
                return False
            found = self._found.setdefault(table, saved.SavedTable())
            found.update(listed)
            found.policies.update(listed.policies)
            self._is_patched = True
            changed -= few
            self._watch(table)  # they may lead to other chains now
        return True

    def _watch(self, table: str) -> None:
        wanted = self._wanted[table]
        found = self._found.get(table, saved.SavedTable())
        # Someone's rule in one of Neutron's chains may lead to a chain of theirs.
        starts = {jumps.chain for jumps in wanted.jumps}
        for name, rules in wanted.chains.items():
            if found.get(name) == rules:
                found[name] = rules  # from now on, to compare them reads none of their text
            else:
                starts.add(name)
        self._watched[table] = reachable(found, starts, wanted.prefixes)
        # A list of bans is empty while it is reloaded, and from one ban to the next.
        theirs = (c for c in self._watched[table] if not c.startswith(wanted.prefixes))
        dropping = {c for c in theirs if not DROPS.isdisjoint(map(target, found.get(c, ())))}
        found.have_dropped = (self._have_dropped.get(table, set()) | dropping) & found.keys()
        self._have_dropped[table] = found.have_dropped

    def _is_watched(self, table: str, chain: str) -> bool:
        is_own = chain.startswith(self._wanted[table].prefixes)
        return table not in self._unreadable and (is_own or chain in self._watched.get(table, ()))
