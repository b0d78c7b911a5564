"""Picks the keys that the agent reads out of a JSON object, however they are spelled. No I/O."""

from __future__ import annotations

import difflib
import functools
import re
from typing import Any

from scanner.agent.port import BINDING_FIELDS
from scanner.core.errors import ConfigError

HOST, TYPE = "binding:host_id", "binding:vif_type"
DETAILS, PROFILE = "binding:vif_details", "binding:profile"
PORT_FIELDS = ("id", "network_id", "device_id", "device_owner", "admin_state_up", "mtu")
FIELDS = (*PORT_FIELDS, HOST, TYPE, DETAILS, PROFILE)
LEVELS = tuple("9876543210")  # of a hierarchical binding; the highest is the host's
MAX_KEYS = 1000  # each is checked for being a misspelling, which is slow

_INNER_KEYS = (*BINDING_FIELDS, "bound_drivers", "connectivity", "migrating_to", *LEVELS)
_OUTER_KEYS = ("port", "ports", "ports_links", "rel")
# Tools differ in their separators. openstacksdk and Ansible also rename two keys.
_SPELLINGS = {re.sub("[_:]", "", key): key for key in (*FIELDS, *_INNER_KEYS, *_OUTER_KEYS)}
_SPELLINGS.update(isadminstateup="admin_state_up", openstackports="ports")


class _Twice:
    """The value of a key that one object gives twice, differently."""

    def __repr__(self) -> str:
        return "..."


_TWICE = _Twice()


class Picker:
    """Serves one file. Other keys are dropped at once, so that a large one is never held whole."""

    def __init__(self) -> None:
        self._port_keys: set[str] = set()
        self._near_misses: dict[str, str] = {}  # from a key to the field that it nearly spells

    def pick(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Return the known fields. In a port, "?field" holds a key that nearly spells one."""
        fields = known_fields(pairs)
        if "id" in fields or "network_id" in fields:
            keys = set(dict(pairs))
            self._check_spelling(keys - self._port_keys)
            for key in sorted(keys.intersection(self._near_misses)):
                fields[f"?{self._near_misses[key]}"] = key
        return fields

    def _check_spelling(self, new_keys: set[str]) -> None:
        # Ignoring a misspelled admin_state_up would let traffic through in silence.
        self._port_keys |= new_keys
        if len(self._port_keys) > MAX_KEYS:
            raise ConfigError(f"more than the limit of {MAX_KEYS:,} different keys in its ports")
        for key in new_keys:
            close = difflib.get_close_matches(_plain(key), _SPELLINGS, 1, 0.88)
            if close and field_of(key) is None:
                self._near_misses[key] = _SPELLINGS[close[0]]


def known_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if field := field_of(key):
            value = value.strip() if isinstance(value, str) else value
            fields[field] = _TWICE if field in fields and fields[field] != value else value
    return fields


def unambiguous(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields`, unless one of them was given twice. Objects that we ignore may do that."""
    for field, value in fields.items():
        if value is _TWICE:
            raise ConfigError(f'gives "{field}" twice')
    return fields


@functools.lru_cache(maxsize=1024)
def field_of(key: str) -> str | None:
    return _SPELLINGS.get(_plain(key))


def _plain(key: str) -> str:
    return re.sub(r"[\s_:-]", "", key[:64].lower())
