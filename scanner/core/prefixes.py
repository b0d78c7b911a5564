"""The starts of link names, which say what a scanner takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scanner.core.errors import ConfigError
from scanner.core.link import MAX_NAME_BYTES, name_to_bytes
from scanner.core.text import printable

DEVICE_PREFIX = "tap"  # starts the name of every port's device
ID_CHARACTERS = 11  # of a port's or a network's id, in a link's name


def device_of(port_id: str) -> str:
    return DEVICE_PREFIX + port_id[:ID_CHARACTERS]


def check_prefixes(prefixes: Iterable[str] | None) -> tuple[str, ...] | None:
    """Return `prefixes` as a tuple, refusing any that no link name can start with."""
    if prefixes is None:
        return None
    single = isinstance(prefixes, (str, bytes)) or not isinstance(prefixes, Iterable)
    names: tuple[Any, ...] = (prefixes,) if single else tuple(prefixes)
    if not names:
        raise ConfigError("no prefix is given, so no link would match")
    for name in names:
        if not isinstance(name, str):
            raise ConfigError(f"a prefix is a string, not {name!r}")
        if not name:
            raise ConfigError("a prefix cannot be empty")
        if len(name_to_bytes(name)) > MAX_NAME_BYTES:
            raise ConfigError(
                f'prefix "{printable(name)}" is longer than a link name ({MAX_NAME_BYTES} bytes)'
            )
        if not set(name).isdisjoint("/: \t\n\r\f\v\0"):
            raise ConfigError(
                f'prefix "{printable(name)}" holds a space, "/" or ":", as no link name does'
            )
    return names


def check_covers_ports(prefixes: tuple[str, ...] | None) -> None:
    if prefixes and not any(DEVICE_PREFIX.startswith(p[: len(DEVICE_PREFIX)]) for p in prefixes):
        raise ConfigError(
            f'prefixes must take "{DEVICE_PREFIX}", which starts every port\'s device'
        )
