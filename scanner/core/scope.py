"""Which links a scanner takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scanner.core.errors import ConfigError
from scanner.core.link import MAX_NAME_BYTES, Link, name_to_bytes
from scanner.core.ports import DEVICE_PREFIX
from scanner.core.text import printable


class _Default(tuple[str, ...]):
    """Tells prefixes that were left out from the same ones that were asked for."""


DEFAULT_PREFIXES = _Default([DEVICE_PREFIX])


class Scope:
    """Links whose name starts with one of `prefixes`, and that are of one of `kinds`.

    None allows any. The default prefixes apply only where no kind is given.
    """

    def __init__(self, prefixes: Iterable[str] | None, kinds: Iterable[str] | None = None) -> None:
        names = choose_prefixes(prefixes, kinds)
        self.prefixes = None if names is None else tuple(map(name_to_bytes, names))
        self.kinds = None if kinds is None else check_words(kinds, "kind")
        if self.kinds and any(kind.split() != [kind] for kind in self.kinds):
            raise ConfigError("a kind holds no space")
        if self.kinds and "tap" in self.kinds:
            raise ConfigError('the kernel calls the kind of a tap "tun"')

    def takes_name(self, name: bytes) -> bool:
        return self.prefixes is None or name.startswith(self.prefixes)

    def takes_kind(self, link: Link) -> bool:
        return self.kinds is None or link.kind in self.kinds


def check_words(words: Iterable[str], noun: str) -> tuple[str, ...]:
    """Return `words` as a tuple that is not empty. A string is split at its commas."""
    is_single = isinstance(words, (str, bytes)) or not isinstance(words, Iterable)
    found: tuple[Any, ...] = (words,) if is_single else tuple(words)
    if not found:
        raise ConfigError(f"no {noun} is given, so no link would match")
    for word in found:
        if not isinstance(word, str):
            raise ConfigError(f"a {noun} is a string, not {word!r}")
    found = tuple(part for word in found for part in word.split(","))
    if "" in found:
        raise ConfigError(f"a {noun} cannot be empty")
    return found


def choose_prefixes(
    prefixes: Iterable[str] | None, kinds: Iterable[str] | None
) -> tuple[str, ...] | None:
    """Return the prefixes that apply. Whoever names only kinds means links of any name."""
    is_left_out = isinstance(prefixes, _Default)
    return None if is_left_out and kinds is not None else check_prefixes(prefixes)


def check_prefixes(prefixes: Iterable[str] | None) -> tuple[str, ...] | None:
    """Return `prefixes` as a tuple, refusing any that no link name can start with.

    A final "*" changes nothing. Alone it takes any name, for which None is returned.
    """
    if prefixes is None:
        return None
    names = tuple(word.removesuffix("*") for word in check_words(prefixes, "prefix"))
    for name in names:
        if len(name_to_bytes(name)) > MAX_NAME_BYTES:
            raise ConfigError(
                f'prefix "{printable(name)}" is longer than a link name ({MAX_NAME_BYTES} bytes)'
            )
        if not set(name).isdisjoint("/: \t\n\r\f\v\0"):
            raise ConfigError(
                f'prefix "{printable(name)}" holds a space, "/" or ":", as no link name does'
            )
    return None if "" in names else names


def check_covers_ports(prefixes: tuple[str, ...] | None) -> None:
    """Refuse `prefixes` if they cannot take the device of any port."""
    if prefixes and not any(DEVICE_PREFIX.startswith(p[: len(DEVICE_PREFIX)]) for p in prefixes):
        raise ConfigError(
            f'prefixes must take "{DEVICE_PREFIX}", which starts every port\'s device'
        )
