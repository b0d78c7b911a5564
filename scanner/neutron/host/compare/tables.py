"""Compares the tables of iptables, ip6tables or ebtables."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping

from scanner.neutron.firewall.names import EBTABLES, SHARED_CHAIN
from scanner.neutron.firewall.saved import SavedTable
from scanner.neutron.host.compare import blocks, chains, others
from scanner.neutron.host.compare.jumps import in_jumps
from scanner.neutron.host.compare.others import Fate, OtherRules
from scanner.neutron.host.state import Action, Difference, Fault, Found, Guests, Table, Verb

# Where an ACCEPT above Neutron's jumps would take a guest past its zone, filters or anti-spoofing.
_GUARDED = {"raw": ["PREROUTING"], "filter": ["FORWARD"], (EBTABLES, "nat"): ["PREROUTING"]}


def in_tables(
    program: str, wanted: Mapping[str, Table], found: Found, guests: Guests
) -> Iterator[Difference]:
    """All that can be repaired is one difference, with the program's name as its subject."""
    repairable: dict[str, list[Fault]] = {}
    for name, table in wanted.items():
        if name in found.unreadable:  # [unknown is unsafe]
            what = f"the {name} table of {program} cannot be read: {found.unreadable[name]}"
            advice = "it is neither checked nor repaired until it can"
            yield Difference(f"{program} {name}", what, guests.all_taps, (), advice, is_hole=True)
            continue
        read = found.tables.get(name, SavedTable())
        guarded = _GUARDED.get((program, name) if program == EBTABLES else name, [])
        faults = [
            *chains.in_chains(table, read, guests),
            *in_jumps(table, read, guarded, name != "raw", guests),
            *chains.left_over(table, read),
        ]
        if with_commands := [fault for fault in faults if fault.commands]:
            repairable[name] = with_commands
        yield from _beside_blocks(program, name, [f for f in faults if not f.commands])
        if name == "filter":
            yield from _in_others_rules(program, table, read, guests)
    if repairable:
        yield _to_repair(program, repairable, found)


def _beside_blocks(program: str, table: str, faults: list[Fault]) -> Iterator[Difference]:
    """Name the holes that only the operator can close: one for each chain."""
    by_chain = collections.defaultdict(list)
    for fault in faults:
        by_chain[fault.chain].append(fault)
    for chain, each in by_chain.items():
        what = f"{chain} in the {table} table of {program} {each[0].what}"
        advice = "traffic may skip its rules there, but a repair would undo a block, so it is left"
        taps = {tap for fault in each for tap in fault.taps}
        yield Difference(f"{program} {table} {chain}", what, taps, (), advice, is_hole=True)


def _in_others_rules(
    program: str, wanted: Table, found: SavedTable, guests: Guests
) -> Iterator[Difference]:
    """These are only named."""
    theirs = OtherRules(found, wanted.prefixes, others.of_filtered_taps(guests))
    for rule in found.get(SHARED_CHAIN, ()):
        if Fate.ACCEPTED in theirs.fate(rule):
            what = f'"{rule}" in {SHARED_CHAIN} of {program} lets guests past their rules'
            subject = f"{program} {SHARED_CHAIN}"
            yield Difference(subject, what, guests.taps, (), "delete it", is_hole=True)
            break
    for chain, rule, blocked in blocks.find(wanted, found, guests):
        what = f'"{rule}" in {chain} of {program} blocks its traffic'
        advice = "unless that is meant, delete the rule"
        yield Difference(f"{program} {chain} {rule}", what, blocked, (), advice)


def _to_repair(program: str, faults: Mapping[str, list[Fault]], found: Found) -> Difference:
    """The remedy leaves out the tables that a script may be working on, or waits if all are."""
    ready = [name for name in faults if name not in found.spared_until]
    not_before = 0.0 if ready else min(found.spared_until[name] for name in faults)
    names = ready or list(faults)
    first, count = faults[names[0]][0], sum(map(len, faults.values()))
    what = f"{first.chain} in the {names[0]} table of {program} {first.what}"
    if count > 1:
        what += f", and {count - 1} more chains differ"
    if writer := found.writers.get((names[0], first.chain)) or found.writers.get((names[0], None)):
        what += f"; last written by {writer}"
    commands = tuple((n, tuple(c for fault in faults[n] for c in fault.commands)) for n in names)
    taps = {tap for each in faults.values() for fault in each for tap in fault.taps}
    remedy = [Action(Verb.WRITE_RULES, program, commands)]
    return Difference(program, what, taps, remedy, is_hole=True, not_before=not_before)
