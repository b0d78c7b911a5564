"""Compares the tables of iptables, ip6tables or ebtables."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from scanner.core.ports import DEVICE_PREFIX
from scanner.neutron.firewall.names import EBTABLES, short_id
from scanner.neutron.host.compare import blocks, chains
from scanner.neutron.host.state import Action, Difference, Found, Guests, Table, Verb

# Where an ACCEPT above Neutron's jumps would take a guest past its zone, filters or anti-spoofing.
_GUARDED = {"raw": ["PREROUTING"], "filter": ["FORWARD"], (EBTABLES, "nat"): ["PREROUTING"]}


def in_tables(
    program: str, wanted: Mapping[str, Table], found: Found, guests: Guests
) -> Iterator[Difference]:
    """Compare the tables of iptables, ip6tables or ebtables."""
    all_taps = [*guests.taps, *guests.other_taps]
    faults: dict[str, list[chains.Fault]] = {}
    for name, table in wanted.items():
        if name in found.unreadable:  # 5
            what = f"the {name} table of {program} cannot be read: {found.unreadable[name]}"
            advice = "it is neither checked nor repaired until it can"
            yield Difference(f"{program} {name}", what, all_taps, (), advice)
            continue
        guarded = _GUARDED.get((program, name) if program == EBTABLES else name, [])
        read = found.tables.get(name, {})
        all_faults = chains.faults(table, read, guarded, guests)
        faults[name] = [fault for fault in all_faults if fault.commands]
        for fault in (fault for fault in all_faults if not fault.commands):  # 2
            what = f"{fault.chain} in the {name} table of {program} {fault.what}"
            advice = "it is left so, as moving the jumps would undo a block below that rule"
            taps = _affected([fault], all_taps, guests)
            yield Difference(f"{program} {name} {fault.chain}", what, taps, (), advice, True)
        if rule := chains.accepting_rule(table, read, chains.SHARED_CHAIN, guests):  # 2
            what = f'"{rule}" in {chains.SHARED_CHAIN} of {program} lets guests past their rules'
            yield Difference(f"{program} {chains.SHARED_CHAIN}", what, guests.taps, (), "delete it")
        for chain, rule, blocked in blocks.find(table, read, guests) if name == "filter" else ():
            what = f'"{rule}" in {chain} of {program} blocks its traffic'  # 2
            advice = "unless that is meant, delete the rule"
            yield Difference(f"{program} {chain} {rule}", what, blocked, (), advice)
    if every := [(name, fault) for name in faults for fault in faults[name]]:
        table_name, first = every[0]
        what = f"{first.chain} in the {table_name} table of {program} {first.what}"
        what += f", and {len(every) - 1} more chains differ" * (len(every) > 1)
        writers = found.writers
        if writer := writers.get((table_name, first.chain)) or writers.get((table_name, None)):
            what += f"; last written by {writer}"
        commands = tuple(
            (name, tuple(command for fault in faults[name] for command in fault.commands))
            for name in faults
            if faults[name]
        )
        taps = _affected([fault for _, fault in every], all_taps, guests)
        remedy = [Action(Verb.WRITE_RULES, program, commands)]
        yield Difference(program, what, taps, remedy, is_hole=True)


def _affected(faults: list[chains.Fault], taps: list[str], guests: Guests) -> set[str]:
    """A chain's name holds ten characters of a port's id, and a comment lacks the first."""
    start = len(DEVICE_PREFIX)
    marks = {mark: tap for tap in taps for mark in (tap, short_id(tap), tap[start + 1 :])}
    found: set[str] = set()
    for fault in faults:
        in_name = re.search(r"(?:-qos-[io]|-[ios](?!g-)|-(?=tap))(.+)$", fault.chain)
        in_rules = [re.search(r'(tap\S+)|"(?:Set zone for|Make) ([^ "]+)', r) for r in fault.rules]
        if in_name or (in_rules and all(in_rules)):
            named = [in_name[1]] if in_name else [m[1] or m[2] for m in in_rules if m]
            found.update(marks[mark] for mark in named if mark in marks)
        elif fault.what != "is left over":
            found.update(guests.taps if fault.is_skipped else taps)
    return found
