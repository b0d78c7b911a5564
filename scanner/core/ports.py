"""How Neutron spells a port's id, and the links that are named after ids."""

from __future__ import annotations

import re

DEVICE_PREFIX, BRIDGE_PREFIX = "tap", "brq"
_ID_CHARACTERS = 11
_UUID = re.compile(r"[0-9A-Fa-f-]{32,36}")


def normalize_id(identifier: str) -> str:
    """Return a UUID in lower case, as Neutron and Nova know it, and any other name as it is."""
    return identifier.lower() if _UUID.fullmatch(identifier) else identifier


def device_of(port_id: str) -> str:
    return DEVICE_PREFIX + port_id[:_ID_CHARACTERS]


def bridge_of(network_id: str) -> str:
    return BRIDGE_PREFIX + network_id[:_ID_CHARACTERS]
