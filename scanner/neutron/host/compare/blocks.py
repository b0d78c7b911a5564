"""Finds other programs' rules that cut whole ports off, so that they can be named. No I/O."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterator

from scanner.neutron.firewall.names import Chains, short_id
from scanner.neutron.firewall.spelling import key_of, masked, options, target
from scanner.neutron.host.compare.chains import (
    DROPS,
    FOR_ALL,
    HARMLESS,
    SHARED_CHAIN,
    may_name,
)
from scanner.neutron.host.state import Guests, Table

_LINK_FLAGS = "-i", "-o", "--physdev-in", "--physdev-out"


def find(wanted: Table, found: Chains, guests: Guests) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the chain and the text of each rule that cuts whole ports off, with those taps."""
    for chain, rules in found.items():
        own = wanted.chains.get(chain)
        if rules == own or (own is None and chain not in ("FORWARD", SHARED_CHAIN)):
            continue
        if own is not None and not re.search(r"-(FORWARD|sg-chain|[ios][0-9a-f-]{10})$", chain):
            continue
        known = set(map(key_of, own or ()))
        ours = [
            place
            for place, rule in enumerate(rules)
            if key_of(rule) in known or target(rule).startswith(wanted.prefixes)
        ]
        its_own = [tap for tap in guests.taps if chain.endswith(short_id(tap))]
        for rule in rules[: max(ours, default=0)]:
            if key_of(rule) not in known and _always_drops(rule, found, wanted.prefixes):
                taps = [tap for tap in its_own or guests.taps if _takes_in(rule, tap, guests)]
                yield from [(chain, rule, taps)] if taps else []


def _always_drops(rule: str, table: Chains, prefixes: tuple[str, ...]) -> bool:
    """Its own chain, such as one that logs first, is followed one level down."""
    inner = () if target(rule).startswith(prefixes) else table.get(target(rule), ())
    verdicts = [each for each in inner if target(each) not in HARMLESS - DROPS]
    if verdicts and options(verdicts[0]).keys() <= FOR_ALL:
        rule = verdicts[0]
    return target(rule) in DROPS


def _takes_in(rule: str, tap: str, guests: Guests) -> bool:
    """Tell whether `rule` matches all that goes to a tap, or all that comes from it."""
    matches = {flag: value for flag, value in options(rule).items() if flag not in FOR_ALL}
    if "-m" in options(rule) or {"--physdev-in", "--physdev-out"} <= matches.keys():
        return False
    if {"-s", "-d"} <= matches.keys():
        return False
    for flag, value in matches.items():
        if flag in ("-s", "-d"):
            own = (ipaddress.ip_address(a).packed for a in guests.addresses.get(tap, ()))
            fits = any(map(masked(value).holds, own))
        else:
            link = {"-i": guests.taps[tap], "-o": guests.taps[tap]}.get(flag, tap)
            fits = flag in _LINK_FLAGS and may_name(matches, flag, link)
        if not fits:
            return False
    return True
