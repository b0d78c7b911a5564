"""What the heartbeat adds to `openstack network agent show`. No I/O."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from scanner import __version__
from scanner.core.text import printable

# The server keeps the configuration as JSON in a column of 4,095 characters, and a
# heartbeat that does not fit fails. The stock loop adds its count of devices after us.
_MOST_JSON = 4095 - len(', "devices": 100000')
SOUND = "sound"
_MOST_NAMED = 10
_MOST_TEXT = 240


def update(
    configuration: dict[str, Any],
    parked: Mapping[str, str],
    stuck: str | None,
    counters: Mapping[str, float],
    damage: Mapping[str, str],
    verdict: str | None = None,
) -> None:
    """Put our entries in `configuration`, as many as fit, the most important first.

    `verdict` is `SOUND`, the reason why the host is not, or None if nothing checks it.
    """
    why = None if verdict in (None, SOUND) else str(verdict)[:_MOST_TEXT]
    ours: dict[str, Any] = {
        "scanner_version": __version__,
        **({"scanner_sound": not why, "scanner_why": why} if verdict else {}),
        "scanner_stuck": stuck[:_MOST_TEXT] if stuck else False,
        "parked_devices": len(parked),
        **{f"scanner_{name}": count for name, count in counters.items()},
    }
    lists = {"scanner_parked": dict(sorted(parked.items(), key=str)), "scanner_damage": damage}
    ours.update({key: {} for key in lists})
    for key in ours:
        configuration.pop(key, None)
    for key, value in ours.items():
        _add_if_it_fits(configuration, configuration, key, value)
    for key, causes in lists.items():
        for name in list(causes)[:_MOST_NAMED]:
            _add_if_it_fits(configuration, ours[key], printable(name), causes[name][:_MOST_TEXT])


def _add_if_it_fits(whole: dict[str, Any], part: dict[str, Any], key: str, value: Any) -> None:
    part[key] = value
    if len(json.dumps(whole, default=str)) > _MOST_JSON:
        del part[key]
