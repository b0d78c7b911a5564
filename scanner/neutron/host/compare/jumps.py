"""Compares the jumps that lead from the chains of all programs to Neutron's own.

In a *guarded* chain no rule above them may accept a guest's traffic. The jumps then move above that
rule, but never above one that may drop a packet which they would accept. No other program's rule is
changed, or moved.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from scanner.neutron.firewall.saved import SavedTable
from scanner.neutron.firewall.spelling import is_same, target
from scanner.neutron.host.compare import others
from scanner.neutron.host.compare.others import Fate, OtherRules, PossibleBlocks
from scanner.neutron.host.state import Fault, Guests, Jumps, Table


class _Chain:
    """The rules of one shared chain, as the commands so far leave them."""

    def __init__(self, name: str, rules: Sequence[str], prefixes: tuple[str, ...]) -> None:
        self.name = name
        self.rules: list[str] = []
        self.foreign: list[int] = []  # the places of other programs' rules
        self._by_target: dict[str, list[int]] = {}
        self._prefixes = prefixes
        self.become(list(rules))

    def become(self, rules: list[str]) -> None:
        """After a flush each tap's jumps are appended, so the rules above are not read again."""
        if rules[: len(self.rules)] != self.rules:
            self.rules, self.foreign, self._by_target = [], [], {}
        for place in range(len(self.rules), len(rules)):
            self._by_target.setdefault(leads_to := target(rules[place]), []).append(place)
            if not leads_to.startswith(self._prefixes):
                self.foreign.append(place)
        self.rules = rules

    def places_of(self, jump: str) -> list[int]:
        return [p for p in self._by_target.get(target(jump), ()) if is_same(self.rules[p], jump)]


class _Guard(NamedTuple):
    """What other programs' rules in a guarded chain do."""

    to_filtered: OtherRules  # to the traffic that must meet Neutron's rules
    to_accepted: OtherRules | None  # to the traffic that those may accept, if there is any


def in_jumps(
    wanted: Table, found: SavedTable, guarded: Collection[str], may_accept: bool, guests: Guests
) -> Iterator[Fault]:
    """`may_accept` tells whether Neutron's rules in this table accept any packet.

    The commands must run in the order of the faults.
    """
    chains: dict[str, _Chain] = {}
    for jumps in wanted.jumps:
        name = jumps.chain
        is_missing = name not in found and name not in chains and not name.isupper()
        if name not in chains:
            chains[name] = _Chain(name, found.get(name, ()), wanted.prefixes)
        chain = chains[name]
        guard = _guard(wanted, found, jumps, may_accept, guests) if name in guarded else None
        if not (what := _find_fault(chain, jumps, guard)):
            continue
        is_lost = not _are_in_order(chain, jumps)
        commands, rules = _write_commands(chain, jumps, _choose_place(chain, jumps, guard))
        chain.become(rules)
        taps = [jumps.tap] if jumps.tap else guests.all_taps if is_lost else list(guests.taps)
        yield Fault(name, what, taps, [f"-N {name}", *commands] if is_missing else commands)


def _find_fault(chain: _Chain, jumps: Jumps, guard: _Guard | None) -> str | None:
    if not _are_in_order(chain, jumps):
        return "has lost its jump to Neutron's rules"
    if guard and (skips := _skipping(chain, guard, chain.places_of(jumps.rules[-1])[0])):
        return f'has "{chain.rules[skips[0]]}" above Neutron\'s rules'
    return None


def _choose_place(chain: _Chain, jumps: Jumps, guard: _Guard | None) -> int:
    """Return the place of the rule before which the last jump belongs: as low as will do."""
    present = chain.places_of(jumps.rules[-1])
    if not guard:
        return present[0] if present else 0
    lowest = present[0] if present else _place_for_lost(chain, jumps, guard)
    for skip in _skipping(chain, guard, lowest):  # [blocks hold]
        overtaken = [chain.rules[place] for place in chain.foreign if skip <= place < lowest]
        blocks = guard.to_accepted
        if not (blocks and Fate.DROPPED in blocks.fate_in(chain.name, *overtaken)):
            return skip
    return lowest


def _write_commands(chain: _Chain, jumps: Jumps, place: int) -> tuple[list[str], list[str]]:
    """Return the commands that put the jumps at `place`, and the rules that they leave.

    A jump that is above that place, and in order, stays where it is.
    """
    moving, last = list(jumps.rules), -1
    while moving and (places := chain.places_of(moving[0])) and last < places[0] <= place:
        last = places[0]
        moving.pop(0)
    if moving and last == place:  # the others must follow it
        place += 1
    old = sorted(p for jump in moving for p in chain.places_of(jump))
    commands = [f"-D {chain.name} {chain.rules[p]}" for p in old]
    rules = [rule for p, rule in enumerate(chain.rules) if p not in old]
    for new, jump in enumerate(moving, place - sum(p < place for p in old)):
        rules.insert(new, jump)
        commands.append(f"-I {chain.name} {new + 1} {jump}")
    return commands, rules


def _are_in_order(chain: _Chain, jumps: Jumps) -> bool:
    firsts = [places[0] for jump in jumps.rules if (places := chain.places_of(jump))]
    return len(firsts) == len(jumps.rules) and firsts == sorted(firsts)


def _skipping(chain: _Chain, guard: _Guard, below: int) -> list[int]:
    """Return the places of the rules above `below` that may take a guest past the jumps."""
    return [
        place
        for place in chain.foreign
        if place < below
        and Fate.ACCEPTED in guard.to_filtered.fate_in(chain.name, chain.rules[place])
    ]


def _place_for_lost(chain: _Chain, jumps: Jumps, guard: _Guard) -> int:
    """Return the end of the chain, or the catch-all DROP with which a firewall ends it."""
    start = max((p for jump in jumps.rules for p in chain.places_of(jump)[:1]), default=0)
    places = (place for place in chain.foreign if place >= start)
    ends = (place for place in places if guard.to_filtered.is_catch_all_drop(chain.rules[place]))
    return next(ends, len(chain.rules))


def _guard(
    wanted: Table, found: SavedTable, jumps: Jumps, may_accept: bool, guests: Guests
) -> _Guard:
    if jumps.tap:
        filtered = accepted = others.of_one_tap(jumps.tap, guests)
    else:
        filtered, accepted = others.of_filtered_taps(guests), others.of_all_taps(guests)
    return _Guard(
        OtherRules(found, wanted.prefixes, filtered),
        PossibleBlocks(found, wanted.prefixes, accepted) if may_accept else None,
    )
