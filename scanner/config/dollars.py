"""Makes the "$key" references in values ready for oslo.config to follow. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from oslo_config import cfg

from scanner.config import inifile
from scanner.config.inifile import DEFAULT, MAX_VALUE, Entry

RULE = '"$" must start the name of a key that is set; write "$$" for a dollar sign'
_ENDLESS = (
    f'the "$" references go round in a circle, or grow past the limit of {MAX_VALUE:,} characters'
)
# As oslo.config reads them: "$$", "$key" or "$section.key", the last two also in braces.
_DOLLAR = re.compile(r"\$\$|\$(?P<brace>\{)?(?:(?P<section>\w+)\.)?(?P<key>\w+)(?(brace)\})")

Entries = dict[tuple[str, str], Entry]  # by section and key


class _Reference(NamedTuple):
    section: str | None
    key: str
    start: int  # in the value
    end: int


def prepare(conf: cfg.ConfigOpts, entries: Entries, defaults: dict[str, Entry]) -> Entries:
    """Return `entries` with those of `defaults` that they name, and register these in `conf`."""
    _check_growth(entries, defaults)
    entries = {where: _with_defaults_filled_in(e, defaults) for where, e in entries.items()}
    for entry in _named_by_dollars(list(entries.values()), defaults):
        entries[DEFAULT, entry.key] = entry
        if entry.key not in conf:
            conf.register_opt(cfg.StrOpt(entry.key, default=""))
    return entries


def _check_growth(entries: Entries, defaults: dict[str, Entry]) -> None:
    """Follow every reference, up to a limit. oslo.config has none."""
    left = MAX_VALUE
    for entry in entries.values():
        to_follow = [entry]
        while to_follow:
            for named in _named_by(to_follow.pop(), entries, defaults):
                to_follow.append(named)
                left -= len(named.value) or 1
                if left < 0:
                    raise entry.problem(f"{entry.key}: {_ENDLESS}")


def _named_by(entry: Entry, entries: Entries, defaults: dict[str, Entry]) -> Iterator[Entry]:
    """Yield each entry that a reference may mean: a bare key is in its section or in [DEFAULT]."""
    for reference in _references(entry):
        section, key = reference.section or entry.section, reference.key
        is_itself = (section, key) == (entry.section, entry.key)
        if section != DEFAULT and (section, key) in entries and not is_itself:
            yield entries[section, key]
        if key in defaults and reference.section in (None, DEFAULT):
            yield inifile.clean(defaults[key], key in inifile.LISTS)


def _with_defaults_filled_in(entry: Entry, defaults: dict[str, Entry]) -> Entry:
    """Replace "${DEFAULT.key}", and "$host" in host itself. oslo.config can follow neither."""
    value = entry.value
    for section, key, start, end in reversed(list(_references(entry))):
        is_namesake = section is None and key == entry.key and entry.section != DEFAULT
        if key in defaults and (section == DEFAULT or is_namesake):
            value = value[:start] + inifile.clean(defaults[key], is_list=False).value + value[end:]
    return entry._replace(value=value)


def _named_by_dollars(entries: list[Entry], defaults: dict[str, Entry]) -> list[Entry]:
    """Return the keys of [DEFAULT], such as state_path, that `entries` use as "$key"."""
    named: dict[str, Entry] = {}
    while entries:
        for section, key, _, _ in _references(entries.pop()):
            if section is None and key in defaults and key not in named:
                named[key] = inifile.clean(defaults[key], key in inifile.LISTS)
                entries.append(named[key])
    return list(named.values())


def _references(entry: Entry) -> Iterator[_Reference]:
    for match in _DOLLAR.finditer(entry.value.replace("\\$", "$$")):  # both are a dollar sign
        if match["section"] == entry.key and not match["brace"]:  # host = $host.example.com
            yield _Reference(None, entry.key, match.start(), match.end("section"))
        elif match["key"]:
            yield _Reference(match["section"], match["key"], *match.span())
