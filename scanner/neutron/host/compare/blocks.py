"""Finds other programs' rules that cut whole ports off, so that they can be named."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator

from scanner.neutron.firewall.names import SHARED_CHAIN
from scanner.neutron.firewall.saved import SavedTable
from scanner.neutron.firewall.spelling import key_of, masked, options, target
from scanner.neutron.host.compare.others import Fate, OtherRules, is_unconditional, may_name
from scanner.neutron.host.state import Guests, Table

_BRIDGE_FLAGS, _TAP_FLAGS = ("-i", "-o"), ("--physdev-in", "--physdev-out")


def find(wanted: Table, found: SavedTable, guests: Guests) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the chain and the text of each rule that cuts whole ports off, with those taps."""
    (prefix,) = wanted.prefixes
    for_all_taps = {"FORWARD", SHARED_CHAIN, f"{prefix}FORWARD", f"{prefix}sg-chain"}
    theirs = OtherRules(found, wanted.prefixes, lambda _: True)
    for chain, rules in found.items():
        own, owner = wanted.chains.get(chain, ()), wanted.owners.get(chain)
        if rules == own or not (chain in for_all_taps or owner in guests.taps):
            continue
        known = set(map(key_of, own))
        neutrons = [p for p, r in enumerate(rules) if key_of(r) in known or prefix in target(r)]
        for rule in rules[: max(neutrons, default=0)]:
            name = target(rule)
            if key_of(rule) not in known and theirs.fate(f"-j {name}") is Fate.DROPPED:
                taps = [owner] if owner else guests.taps
                if blocked := [tap for tap in taps if _matches_all_of(rule, tap, guests)]:
                    yield chain, rule, blocked


def _matches_all_of(rule: str, tap: str, guests: Guests) -> bool:
    """Tell whether `rule` matches all that goes to a tap, or all that comes from it."""
    read = options(rule)
    if {"-s", "-d"} <= read.keys() or set(_TAP_FLAGS) <= read.keys():
        return False
    for flag, value in read.items():
        if flag in ("-s", "-d"):
            own = (ipaddress.ip_address(address) for address in guests.addresses.get(tap, ()))
            fits = any(masked(value).holds(address.packed) for address in own)
        elif flag in _BRIDGE_FLAGS + _TAP_FLAGS:
            fits = may_name(read, flag, tap if flag in _TAP_FLAGS else guests.taps[tap])
        else:
            fits = is_unconditional({flag: value})
        if not fits:
            return False
    return True
