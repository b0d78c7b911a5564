"""Finds the fewest commands that make Neutron's part of a table right. No I/O.

No command changes or removes a rule of another program. One that it has put inside a chain of
Neutron's stays there too, if it only drops or logs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from scanner.neutron.firewall.names import Chains
from scanner.neutron.firewall.spelling import Options, is_same, key_of, options, target
from scanner.neutron.host.state import Guests, Jumps, Table

SHARED_CHAIN = "neutron-filter-top"
DROPS = {"DROP", "REJECT"}
HARMLESS = {*DROPS, "LOG", "NFLOG", "ULOG", "TRACE", "AUDIT", "CONTINUE", ""}
# Those in lower case are ebtables', and accept unless they are told otherwise.
_ACCEPTS = {"ACCEPT", "NFQUEUE", "QUEUE", "dnat", "redirect", "mark"}
FOR_ALL = {"-j", "-m", "--reject-with", "--physdev-is-bridged"}
_SAYS_NOTHING_OF_WHO = {*FOR_ALL, "--state"}


class Fault(NamedTuple):
    what: str
    chain: str
    rules: Collection[str]  # that are missing or extra. Empty if it concerns the whole chain.
    commands: list[str]  # none if a repair would undo someone's block
    is_skipped: bool = False


def faults(wanted: Table, found: Chains, guarded: Collection[str], guests: Guests) -> list[Fault]:
    """In the `guarded` chains, no guest's traffic may be accepted above Neutron's jumps.

    The commands must run in the order of the list.
    """
    table = {chain: list(rules) for chain, rules in found.items()}  # as the commands leave it
    in_chains = [
        fault
        for chain, rules in wanted.chains.items()
        if rules != found.get(chain) and (fault := _in_chain(chain, wanted, found))
    ]
    in_jumps = list(_in_jumps(wanted, table, guarded, guests))
    return [*in_chains, *in_jumps, *_left_over(wanted, table)]


def reachable(found: Chains, starts: Iterable[str], prefixes: tuple[str, ...]) -> set[str]:
    """Return the targets of `starts`, and theirs, without following Neutron's own chains."""
    seen, waiting = set(starts), list(starts)
    while waiting:
        targets = set(map(target, found.get(waiting.pop(), ()))) - seen
        seen |= targets
        waiting += [name for name in targets if not name.startswith(prefixes)]
    return seen


def _in_chain(chain: str, neutrons: Table, table: Chains) -> Fault | None:
    wanted, prefixes = neutrons.chains[chain], neutrons.prefixes
    if (found := table.get(chain)) is None:
        return Fault("is gone", chain, (), [f"-N {chain}", *(f"-A {chain} {r}" for r in wanted)])
    matched, extra = 0, []
    for rule in found:
        if matched < len(wanted) and is_same(rule, wanted[matched]):
            matched += 1
        else:
            extra.append(rule)
    if matched == len(wanted) and all(_is_harmless(rule, table, prefixes) for rule in extra):
        return None
    places = {key_of(rule): place for place, rule in enumerate(wanted, 1)}
    kept: dict[int, list[str]] = {}  # by the number of Neutron's rules above them
    place, foreign = 0, []
    for rule in found:
        if key_of(rule) in places:
            place = places[key_of(rule)]
        elif _is_harmless(rule, table, prefixes):
            kept.setdefault(place, []).append(rule)
        else:
            foreign.append(rule)
    rules = kept.get(0, [])
    for place, rule in enumerate(wanted, 1):
        rules += [rule, *kept.get(place, ())]
    present = set(map(key_of, found))
    missing = [rule for rule in wanted if key_of(rule) not in present]
    what = "has its rules in another order"
    if missing or foreign:
        what = f'has "{foreign[0]}"' if foreign else f"lacks {len(missing)} of its rules"
    commands = [f"-F {chain}", *(f"-A {chain} {rule}" for rule in rules)]
    return Fault(what, chain, missing + foreign, commands)


def _in_jumps(
    wanted: Table, table: dict[str, list[str]], guarded: Collection[str], guests: Guests
) -> Iterator[Fault]:
    listed: dict[str, _Listing] = {}
    for jumps in wanted.jumps:
        chain, commands = jumps.chain, []
        if chain not in table:
            table[chain], commands = [], [] if chain.isupper() else [f"-N {chain}"]
        rules = table[chain]
        if chain not in listed:
            listed[chain] = _Listing(rules, wanted)
        places = [listed[chain].places.get(target(jump), []) for jump in jumps.rules]
        places = [[p for p in ps if is_same(rules[p], j)] for ps, j in zip(places, jumps.rules)]
        firsts = [found[0] for found in places if found]
        is_whole = len(firsts) == len(places) and firsts == sorted(firsts)
        path = _Path(table, wanted, guests, jumps)
        others = listed[chain].others if chain in guarded else []
        above = [p for p in others if p < firsts[-1]] if is_whole else others
        skip = next((p for p in above if path.skips(rules[p])), None)
        if is_whole and skip is None:
            continue
        what = "has lost its jump to Neutron's rules"
        if is_whole and skip is not None:
            what = f'has "{rules[skip]}" above Neutron\'s rules'
            # An exception to a block stands above it, and the jumps would have to go above both.
            is_exception = not any(path.accepts_all(rules[p]) for p in above)
            if is_exception and any(p > skip and path.may_drop(rules[p]) for p in above):
                yield Fault(what, chain, jumps.rules if jumps.tap else (), [], is_skipped=True)
                continue
        # As low as will do, so that an operator's block stays above them.
        limits = [*firsts, len(rules) if chain in guarded else 0, *([] if skip is None else [skip])]
        if not firsts:
            limits += [p for p in others if path.drops_all(rules[p])][:1]
        for place in sorted((p for found in places for p in found), reverse=True):
            commands.append(f"-D {chain} {rules.pop(place)}")
        for place, jump in enumerate(jumps.rules, min(limits)):
            rules.insert(place, jump)
            commands.append(f"-I {chain} {place + 1} {jump}")
        del listed[chain]
        yield Fault(what, chain, jumps.rules if jumps.tap else (), commands, is_whole)


def accepting_rule(wanted: Table, found: Chains, chain: str, guests: Guests) -> str | None:
    """Return another program's rule in `chain` that may accept a guest's traffic."""
    path = _Path(found, wanted, guests, Jumps(chain, ()))
    return next((rule for rule in found.get(chain, ()) if path.accepts(rule)), None)


def _left_over(wanted: Table, table: dict[str, list[str]]) -> Iterator[Fault]:
    """A reload brings back the chains of VMs that are gone."""
    own = {chain for chain in table if chain.startswith(wanted.prefixes)}
    if not (stale := own - wanted.chains.keys() - wanted.unknown):
        return
    jumps = [(c, rule) for c in table.keys() - own for rule in table[c] if target(rule) in stale]
    # Another program's chain may lead to one, and then it cannot be deleted.
    used = {target(rule) for chain, rule in jumps if not chain.isupper()}
    for chain in sorted(stale - reachable(table, used, ())):
        deletes = [f"-D {c} {rule}" for c, rule in jumps if target(rule) == chain]
        yield Fault("is left over", chain, (), [*deletes, f"-F {chain}", f"-X {chain}"])


class _Listing:
    """A shared chain, sorted into the jumps to Neutron's chains and the other programs' rules."""

    def __init__(self, rules: Sequence[str], wanted: Table) -> None:
        self.places: dict[str, list[int]] = {}  # by target
        self.others: list[int] = []
        for place, name in enumerate(map(target, rules)):
            self.places.setdefault(name, []).append(place)
            if not name.startswith(wanted.prefixes):
                self.others.append(place)
        for shared in {jumps.chain for jumps in wanted.jumps}.intersection(self.places):
            self.others = [place for place in self.others if place not in self.places[shared]]


class _Path:
    """What other programs' rules may do to the traffic that `jumps` should get.

    A guest chooses its own addresses and ports, so only a link's name rules its traffic out.
    """

    def __init__(self, table: Chains, wanted: Table, guests: Guests, jumps: Jumps) -> None:
        self._table = table
        self._prefixes = wanted.prefixes
        self._guests = guests
        self._tap = jumps.tap

    def skips(self, rule: str) -> bool:
        leaves = target(rule) == "RETURN" or "-g" in options(rule)
        return self.accepts(rule) or (leaves and self._may_match(options(rule)))

    def accepts(self, rule: str) -> bool:
        ends = (options(end) for end in self._ends(rule, set()))
        return any(
            end.get("-j") in _ACCEPTS and not {"CONTINUE", "DROP"}.intersection(end.values())
            for end in ends
        )

    def accepts_all(self, rule: str) -> bool:
        return options(rule).keys() <= FOR_ALL and any(
            target(end) == "ACCEPT" and options(end).keys() <= FOR_ALL
            for end in self._ends(rule, set())
        )

    def may_drop(self, rule: str) -> bool:
        return any(target(end) in DROPS for end in self._ends(rule, set()))

    def drops_all(self, rule: str) -> bool:
        """Tell a firewall's last word from a block on someone."""
        return options(rule).keys() <= _SAYS_NOTHING_OF_WHO and any(
            target(end) in DROPS and options(end).keys() <= _SAYS_NOTHING_OF_WHO
            for end in self._ends(rule, set())
        )

    def _ends(self, rule: str, seen: set[str]) -> Iterator[str]:
        """Yield `rule` and the rules that it leads to, if they may match."""
        name = target(rule)
        if not name.startswith(self._prefixes) and self._may_match(options(rule)):
            yield rule
            if name not in seen:
                seen.add(name)
                for inner in self._table.get(name, ()):
                    yield from self._ends(inner, seen)

    def _may_match(self, rule: Options) -> bool:
        taps, tap = self._guests.taps, self._tap
        if tap:  # in ebtables, -i is the bridge's port
            is_on_bridge = tap not in taps or may_name(rule, "--logical-in", taps[tap])
            return may_name(rule, "-i", tap) and is_on_bridge
        ports = [*taps, *self._guests.other_taps, *self._guests.uplinks]
        return (
            "! --physdev-is-bridged" not in rule
            and any(may_name(rule, "-i", b) and may_name(rule, "-o", b) for b in set(taps.values()))
            and any(may_name(rule, "--physdev-in", port) for port in ports)
            and any(may_name(rule, "--physdev-out", port) for port in ports)
        )


def may_name(rule: Options, flag: str, link: str) -> bool:
    """Tell whether what `rule` says with `flag`, if anything, holds for `link`."""

    def fits(pattern: str) -> bool:
        return link.startswith(pattern[:-1]) if pattern.endswith("+") else link == pattern

    return fits(rule.get(flag, "+")) and not fits(rule.get(f"! {flag}", ""))


def _is_harmless(rule: str, table: Chains, prefixes: tuple[str, ...]) -> bool:
    """Tell whether it only drops or logs, itself or through other programs' chains."""
    if target(rule) not in table or "-g" in options(rule):
        return target(rule) in HARMLESS
    ends = reachable(table, [target(rule)], prefixes)
    is_foreign = not any(name.startswith(prefixes) for name in ends)
    return is_foreign and ends - table.keys() <= {*HARMLESS, "RETURN"}
