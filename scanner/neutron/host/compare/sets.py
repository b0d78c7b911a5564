"""Compares the ipsets."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Set

from scanner.core.text import listing
from scanner.neutron.host.state import (
    Action,
    Difference,
    Verb,
)


def in_sets(
    wanted: Mapping[str, Set[str]],
    found: Mapping[str, Mapping[str, bool]],
    users: Mapping[str, Collection[str]],
) -> Iterator[Difference]:
    """`found` tells whether each member matches. [blocks hold] One with "nomatch" stays."""
    if gone := wanted.keys() - found.keys():  # together, as all of iptables waits for them
        changes = tuple((name, True, tuple(sorted(wanted[name])), ()) for name in sorted(gone))
        taps = {tap for name in gone for tap in users[name]}
        remedy = [Action(Verb.WRITE_SETS, "", changes)]
        yield Difference("ipsets", f"the ipsets [{listing(gone, 3)}] are gone", taps, remedy)
    for name in (name for name in wanted if name in found):
        missing = wanted[name] - found[name].keys()
        extra = {member for member in found[name].keys() - wanted[name] if found[name][member]}
        if extra or missing:
            what = f"has {listing(extra, 3)}" if extra else f"lacks {listing(missing, 3)}"
            change = name, False, tuple(sorted(missing)), tuple(sorted(extra))
            subject, remedy = f"ipset {name}", [Action(Verb.WRITE_SETS, name, (change,))]
            yield Difference(subject, f"{subject} {what}", users[name], remedy, is_hole=bool(extra))
