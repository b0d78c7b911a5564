"""Compares a tap's bandwidth limits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from scanner.neutron.host.state import (
    Action,
    Difference,
    Verb,
)

_LIMIT_QDISCS = {"root": "tbf", "ingress": "ingress"}


def in_limits(tap: str, hooks: Iterable[str], found: Mapping[str, str]) -> Iterator[Difference]:
    """`hooks` are where the tap needs a qdisc, and `found` has the kinds that are there."""
    wrong = [hook for hook in hooks if found.get(hook) != _LIMIT_QDISCS[hook]]
    subject = f"the limits of {tap}"
    if remedy := [Action(Verb.SET_LIMIT, tap, hook) for hook in wrong if hook not in found]:
        yield Difference(subject, f"{tap} has lost its bandwidth limit", [tap], remedy)
    elif wrong:  # [theirs stays]
        what = f"{tap} has a {found[wrong[0]]} qdisc in place of its bandwidth limit"
        yield Difference(subject, what, [tap], (), "the limit is back once that is deleted")
