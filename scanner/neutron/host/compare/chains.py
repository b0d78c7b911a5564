"""Compares Neutron's own chains of one table.

Another program's rule in one of them stays if it may drop a packet, is an exception to a block, or
only logs. Any other goes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from scanner.neutron.firewall.saved import SavedTable
from scanner.neutron.firewall.spelling import Key, key_of, options, target
from scanner.neutron.host.compare import others
from scanner.neutron.host.compare.others import (
    DROPS,
    LOGS,
    Fate,
    OtherRules,
    is_unconditional,
    reachable,
)
from scanner.neutron.host.state import Fault, Guests, Table


def in_chains(wanted: Table, found: SavedTable, guests: Guests) -> Iterator[Fault]:
    for chain, rules in wanted.chains.items():
        if chain not in found:
            taps = _affected(chain, rules, [], wanted, guests) or guests.all_taps
            yield Fault(chain, "is gone", taps, [f"-N {chain}", *_appending(chain, rules)])
        elif rules != found[chain]:
            yield from _in_chain(chain, wanted, found, guests)


def left_over(wanted: Table, found: SavedTable) -> Iterator[Fault]:
    """A reload brings back the chains of VMs that are gone."""
    own = {chain for chain in found if chain.startswith(wanted.prefixes)}
    if not (stale := own - wanted.chains.keys() - wanted.unknown):
        return
    jumps = [(c, rule) for c in found.keys() - own for rule in found[c] if target(rule) in stale]
    # Another program's chain may lead to one, and then it cannot be deleted.
    used = {target(rule) for chain, rule in jumps if not chain.isupper()}
    for chain in sorted(stale - reachable(found, used, ())):
        deletes = [f"-D {c} {rule}" for c, rule in jumps if target(rule) == chain]
        taps = [wanted.owners[chain]] if chain in wanted.owners else []
        yield Fault(chain, "is left over", taps, [*deletes, f"-F {chain}", f"-X {chain}"])


def await_deletion(wanted: Table, found: SavedTable) -> bool:
    """Tell whether a chain is empty and unused, as between a script's flush and its `-X`."""
    present = wanted.chains.keys() & found.keys()
    # An empty chain of ebtables may show its policy as a rule.
    empty = {chain for chain in present if found[chain] in ([], ["-j DROP"])}
    # Some are empty by nature, and in some tables all. Those count only if no other has a rule.
    emptied = {chain for chain in empty if empty == present or found[chain] != wanted.chains[chain]}
    return bool(emptied and emptied - {target(r) for rules in found.values() for r in rules})


def _in_chain(chain: str, neutrons: Table, table: SavedTable, guests: Guests) -> Iterator[Fault]:
    wanted, found = neutrons.chains[chain], table[chain]
    places = {key_of(rule): place for place, rule in enumerate(wanted, 1)}
    any_traffic = OtherRules(table, neutrons.prefixes, lambda _: True)
    own, foreign, place = [], [], 0
    kept: dict[int, list[str]] = {}  # by the number of Neutron's rules above them
    last_copies = {key_of(rule): number for number, rule in enumerate(found)}
    exceptions = _exceptions(found, places, last_copies)
    for number, rule in enumerate(found):
        # An earlier copy of one of Neutron's DROP rules is someone's block.
        is_block = target(rule) in DROPS and number < last_copies[key_of(rule)]
        if key_of(rule) in places and not is_block:
            own.append(rule)
            place = places[key_of(rule)]
        elif _only_drops_or_logs(rule, table, neutrons.prefixes):
            kept.setdefault(place, []).append(rule)
        elif Fate.DROPPED in any_traffic.fate(rule) or number in exceptions:  # [blocks hold]
            kept.setdefault(place, []).append(rule)
            yield Fault(chain, f'has "{rule}"', _affected(chain, [], [rule], neutrons, guests), ())
        else:
            foreign.append(rule)
    if not foreign and list(map(key_of, own)) == list(map(key_of, wanted)):
        return
    present = set(map(key_of, own))
    missing = [rule for rule in wanted if key_of(rule) not in present]
    if foreign:
        what = f'has "{foreign[0]}"'
    elif missing:
        what = f"lacks {len(missing)} of its rules"
    else:
        what = "has its rules in another order"
    rules = kept.get(0, [])
    for place, rule in enumerate(wanted, 1):
        rules += [rule, *kept.get(place, ())]
    taps = _affected(chain, missing, foreign, neutrons, guests)
    yield Fault(chain, what, taps, [f"-F {chain}", *_appending(chain, rules)])


def _exceptions(
    found: Sequence[str], own: Collection[Key], last_copies: Mapping[Key, int]
) -> set[int]:
    """Return the places of the exceptions to a block that stands above all of Neutron's rules."""
    above: list[int] = []
    last_block = 0
    for number, rule in enumerate(found):
        if key_of(rule) in own and number == last_copies[key_of(rule)]:
            break
        if target(rule) in DROPS:
            last_block = number
        elif not is_unconditional(options(rule)):
            above.append(number)
    return {number for number in above if number < last_block}


def _affected(
    chain: str, missing: Sequence[str], foreign: Sequence[str], wanted: Table, guests: Guests
) -> list[str]:
    """Return the chain's own tap. In a chain that all share, [unknown is unsafe]."""
    if chain in wanted.owners:
        return [wanted.owners[chain]]
    # Neutron's rules for one tap name it. Another's rule for one tap opens those that it reaches.
    named = {options(r).get("--physdev-in") or options(r).get("--physdev-out") for r in missing}
    may_match = any(map(others.of_all_taps(guests), map(options, foreign)))
    if None in named or may_match or not (missing or foreign):
        return guests.all_taps
    return [tap for tap in guests.all_taps if tap in named]


def _only_drops_or_logs(rule: str, table: SavedTable, prefixes: tuple[str, ...]) -> bool:
    """Tell whether that is all it does, itself or through other programs' chains."""
    name = target(rule)
    if name not in table:
        return name in DROPS | LOGS
    ends = reachable(table, [name], prefixes)
    if "-g" in options(rule) or any(end.startswith(prefixes) for end in ends):
        return False
    verdicts = (ends - table.keys()) | {table.policies.get(end, "") for end in ends}
    return verdicts <= {*DROPS, *LOGS, "RETURN", "-"}


def _appending(chain: str, rules: Sequence[str]) -> list[str]:
    return [f"-A {chain} {rule}" for rule in rules]
