"""Tells what other programs' rules may do to guests' traffic.

A guest chooses its own addresses and ports, so only a link's name rules its traffic out. Any other
condition may hold or not, and both are followed.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable

from scanner.neutron.firewall.names import SHARED_CHAIN, Chains
from scanner.neutron.firewall.saved import SavedTable
from scanner.neutron.firewall.spelling import Options, options, target
from scanner.neutron.host.state import Guests

DROPS = {"DROP", "REJECT"}
LOGS = {"LOG", "NFLOG", "ULOG", "TRACE", "AUDIT", "CONTINUE", ""}
# They change a packet or its connection, and leave it to the next rule.
_MARKS = {"MARK", "CONNMARK", "SECMARK", "CONNSECMARK", "SET"}
_CHANGES = {"CLASSIFY", "DSCP", "TOS", "ECN", "CT", "NOTRACK", "TCPMSS", "CHECKSUM", "TTL", "HL"}
_EBTABLES_CHANGES = {"dnat", "snat", "redirect", "mark"}  # then they accept, unless told otherwise
_NO_CONDITION = {"-j", "-g", "--reject-with", "--physdev-is-bridged"}

Traffic = Callable[[Options], bool]  # tells whether a rule may match any of it


class Fate(enum.Flag):
    """What may become of a packet. A rule with a condition has several."""

    ACCEPTED = enum.auto()
    DROPPED = enum.auto()
    RETURNED = enum.auto()  # it leaves the chain, for the one above or for the policy
    GOES_ON = enum.auto()  # to the next rule


_VERDICTS = {
    **dict.fromkeys(("ACCEPT", "DNAT", "SNAT", "MASQUERADE", "REDIRECT"), Fate.ACCEPTED),
    "RETURN": Fate.RETURNED,
    **dict.fromkeys(DROPS, Fate.DROPPED),
    **dict.fromkeys(LOGS | _MARKS | _CHANGES | {"TEE"}, Fate.GOES_ON),
}


class OtherRules:
    """Those of one table, for some traffic. Chains that start with `prefixes` are Neutron's."""

    def __init__(self, table: SavedTable, prefixes: tuple[str, ...], traffic: Traffic) -> None:
        self._table = table
        self._prefixes = prefixes
        self._traffic = traffic
        self._chains: dict[str, Fate] = {}

    def fate(self, *rules: str) -> Fate:
        """Return what `rules` may do, one after the other."""
        fate = Fate.GOES_ON
        for rule in rules:
            if Fate.GOES_ON in fate:
                fate = fate & ~Fate.GOES_ON | self._fate_of_one(rule)
        return fate

    def fate_in(self, chain: str, *rules: str) -> Fate:
        """The same in a built-in chain, where the policy decides about a packet that returns."""
        fate, is_dropping = self.fate(*rules), self._table.policies.get(chain) == "DROP"
        return _with(fate, Fate.RETURNED, Fate.DROPPED if is_dropping else Fate.ACCEPTED)

    def is_catch_all_drop(self, rule: str) -> bool:
        """Tell whether it drops all new connections alike, as a firewall's last rule does."""
        if self.fate(f"-j {target(rule)}") & (Fate.GOES_ON | Fate.RETURNED):
            return False  # it lets some go on, as a list of allowed addresses does
        rules = [rule]
        for chain in reachable(self._table, [target(rule)], self._prefixes):
            rules += self._table.get(chain, ())
        on_the_way = [each for each in rules if Fate.DROPPED in self.fate(each)]
        return rule in on_the_way and all(map(_is_for_all_new, on_the_way))

    def _fate_of_one(self, rule: str) -> Fate:
        name, read = target(rule), options(rule)
        if name.startswith(self._prefixes) or name == SHARED_CHAIN or not self._traffic(read):
            return Fate.GOES_ON
        if name in self._table:
            fate = self._fate_of_chain(name)
            fate = fate if "-g" in read else _with(fate, Fate.RETURNED, Fate.GOES_ON)
        else:
            if name in _EBTABLES_CHANGES:
                name = read.get(f"--{name}-target", "ACCEPT")
            fate = _VERDICTS.get(name, Fate.ACCEPTED | Fate.DROPPED)  # as NFQUEUE
        return fate if is_unconditional(read) else fate | Fate.GOES_ON

    def _fate_of_chain(self, name: str) -> Fate:
        if name not in self._chains:
            self._chains[name] = Fate.RETURNED  # a loop that nothing leads to can exist
            # In ebtables any chain has a policy.
            end = _VERDICTS.get(self._table.policies.get(name) or "RETURN", Fate.RETURNED)
            self._chains[name] = _with(self.fate(*self._table[name]), Fate.GOES_ON, end)
        return self._chains[name]


class PossibleBlocks(OtherRules):
    """The same, but it also counts as a drop what may only be a part of a block.

    That is a mark, for which a rule elsewhere may drop, and a chain that has had a DROP in it.
    """

    def _fate_of_one(self, rule: str) -> Fate:
        fate, name, read = super()._fate_of_one(rule), target(rule), options(rule)
        is_a_part = name in _MARKS or "--set" in read or name in self._table.have_dropped
        is_theirs = name != SHARED_CHAIN and self._traffic(read)
        return fate | Fate.DROPPED if is_a_part and is_theirs else fate


def of_filtered_taps(guests: Guests) -> Traffic:
    """In iptables: the traffic that must meet the security groups."""
    return _on_bridges(set(guests.taps.values()), guests)


def of_all_taps(guests: Guests) -> Traffic:
    """In iptables: the traffic that Neutron's rules may accept."""
    return _on_bridges({*guests.taps.values(), *guests.bridges}, guests)


def of_one_tap(tap: str, guests: Guests) -> Traffic:
    """In ebtables, where -i is the bridge's port."""
    bridge = guests.taps.get(tap)
    return lambda rule: (
        may_name(rule, "-i", tap) and (not bridge or may_name(rule, "--logical-in", bridge))
    )


def may_name(rule: Options, flag: str, link: str) -> bool:
    """Tell whether what `rule` says with `flag`, if anything, holds for `link`."""

    def fits(pattern: str) -> bool:
        return link.startswith(pattern[:-1]) if pattern.endswith("+") else link == pattern

    return fits(rule.get(flag, "+")) and not fits(rule.get(f"! {flag}", ""))


def is_unconditional(rule: Options) -> bool:
    """Tell whether it matches all bridged traffic."""
    return rule.keys() <= _NO_CONDITION


def reachable(found: Chains, starts: Iterable[str], prefixes: tuple[str, ...]) -> set[str]:
    """Return `starts`, their targets and theirs, without following chains with `prefixes`."""
    seen, waiting = set(starts), list(starts)
    while waiting:
        targets = set(map(target, found.get(waiting.pop(), ()))) - seen
        seen |= targets
        waiting += [name for name in targets if not name.startswith(prefixes)]
    return seen


def _on_bridges(bridges: set[str], guests: Guests) -> Traffic:
    ports = [*guests.all_taps, *guests.uplinks]
    return lambda rule: (
        "! --physdev-is-bridged" not in rule
        and any(may_name(rule, "-i", name) and may_name(rule, "-o", name) for name in bridges)
        and any(may_name(rule, "--physdev-in", port) for port in ports)
        and any(may_name(rule, "--physdev-out", port) for port in ports)
    )


def _is_for_all_new(rule: str) -> bool:
    read = options(rule)
    return read.keys() - {"--state"} <= _NO_CONDITION and "NEW" in read.get("--state", "NEW")


def _with(fate: Fate, old: Fate, new: Fate) -> Fate:
    return fate & ~old | new if old in fate else fate
