"""Names the connections that live on though a port's rules may forbid them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from scanner.neutron.firewall.review import Suspect
from scanner.neutron.host.state import Difference

_MOST_COMMANDS = 3


def in_connections(suspects: Iterable[Suspect]) -> Iterator[Difference]:
    """A certain one is left only while repair is off."""
    commands = collections.defaultdict(list)
    for suspect in suspects:
        commands[suspect.tap, suspect.is_certain].append(suspect.command)
    for (tap, is_certain), each in commands.items():
        count = "a connection" if len(each) == 1 else f"{len(each)} connections"
        if is_certain:
            subject = f"the forbidden connections of {tap}"
            what = f"{tap} has {count} that its rules forbid, and repair is off"
        else:
            subject = f"the doubtful connections of {tap}"
            what = f"the rules of {tap} forbid {count} that may pass another port"
        kinds = sorted(set(each))
        advice = f"to cut, run: {' ; '.join(kinds[:_MOST_COMMANDS])}"
        if len(kinds) > _MOST_COMMANDS:
            advice += f" (and then {len(kinds) - _MOST_COMMANDS} more)"
        yield Difference(subject, what, [tap], advice=advice, is_notice=not is_certain)
