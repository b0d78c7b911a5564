"""The firewall's state from the agent's start, until the running ports have their filters again."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Sequence

from scanner.neutron.common.interfaces import Firewall
from scanner.neutron.firewall import saved
from scanner.neutron.firewall.names import (
    EGRESS,
    INGRESS,
    Chains,
    chain_of,
    chains_in_memory,
    programs_of,
)
from scanner.neutron.firewall.spelling import key_of, member

_SET = re.compile(r"--match-set (\S+)")


class Start:
    """Without a firewall, or on a host without taps, it is over at once."""

    def __init__(self, firewall: Firewall | None = None, devices: Collection[str] = ()) -> None:
        # A new firewall's first update drops the rules of every port that it has not been told of.
        # So each update takes in these devices, and until one has worked nothing else may apply.
        self.inherited: set[str] = set()
        self._firewall = firewall
        self._running = set(devices)  # until each has had its first filters
        self._old_chains: dict[str, Chains] = {}  # by program
        self._old_sets: dict[str, dict[str, bool]] = {}
        if firewall and devices:
            self._read_the_kernel(firewall)

    def forget(self, gone: Collection[str]) -> None:
        self.inherited.difference_update(gone)
        self._running.difference_update(gone)

    def end_for(self, devices: set[str]) -> set[str]:
        """Note an update that has worked. Return those that lost a rule while no agent ran."""
        self.inherited = set()
        first, self._running = self._running & devices, self._running - devices
        changed = self._changed(self._firewall, first) if self._firewall and first else set()
        if not self._running:
            self._old_chains, self._old_sets = {}, {}
        return changed

    def _read_the_kernel(self, firewall: Firewall) -> None:
        for program in programs_of(firewall):
            tables, _ = saved.read_tables(program, is_nft=False)
            self._old_chains[program] = tables.get("filter", {})
        chains = (chain for table in self._old_chains.values() for chain in table.values())
        text = " ".join(rule for chain in chains for rule in chain)
        self.inherited = self._running.intersection(text.split())
        if names := {name for name in _SET.findall(text) if name.startswith("NIPv")}:
            with contextlib.suppress(RuntimeError):  # then their ports count as changed
                self._old_sets = saved.parse_sets(saved.save_sets(names))

    def _changed(self, firewall: Firewall, taps: Iterable[str]) -> set[str]:
        in_memory, prefix = chains_in_memory(firewall), f"{firewall.iptables.wrap_name}-"
        unshrunk = {
            name
            for name, addresses in firewall.ipset.ipset_sets.items()
            if name in self._old_sets and self._old_sets[name].keys() <= set(map(member, addresses))
        }
        return {
            tap
            for tap in taps
            for program, chains in in_memory.items()
            for chain in (chain_of(tap, INGRESS), chain_of(tap, EGRESS))
            if _may_allow_less(
                chains.get(chain, ()), self._old_chains[program].get(prefix + chain, ()), unshrunk
            )
        }


def _may_allow_less(new: Sequence[str], old: Sequence[str], unshrunk_sets: set[str]) -> bool:
    """Rules only ever allow, so a chain allows less if it lacks an old rule, or has a new DROP."""
    if not new:
        return False  # the port has no filters
    had_no_last_drop = key_of(new[-1]) not in map(key_of, old)
    has_lost_a_rule = not set(map(key_of, old)) <= set(map(key_of, new))
    return (
        had_no_last_drop or has_lost_a_rule or not unshrunk_sets >= {*_SET.findall(" ".join(old))}
    )
