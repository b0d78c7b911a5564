"""Reads `[scanner]` from the config files of Neutron's agent, as `check-config` reads it.

Nothing is registered with Neutron's own options, where a bad value would raise.
"""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from oslo_config import cfg

from scanner.config import dollars, inifile, options
from scanner.config.inifile import DEFAULT, Entry
from scanner.config.options import GROUP
from scanner.config.textfile import read_text
from scanner.core.errors import ConfigError

LOG = logging.getLogger(__name__)

RETRY_OPTIONS = ("max_attempts", "retry_delay", "cooldown")
_OPTIONS = (*RETRY_OPTIONS, "receive_buffer", "max_rpcs", "repair")
_BY_NAME = {option.name: option for option in options.OPTIONS}


def read(conf: Any = cfg.CONF) -> dict[str, Any]:
    """Return the options that count under Neutron, and warn of each entry that will not."""
    return parse(_entries(conf), lambda mistake: LOG.warning("%s", mistake))


def parse(entries: Iterable[Entry], warn: Callable[[str], None]) -> dict[str, Any]:
    ours: dict[str, Entry] = {}
    defaults: dict[str, Entry] = {}
    for entry in entries:
        if advice := _advice(entry):
            cause = f'"{entry.key}" in [{entry.section}] is ignored by l2-scanner; {advice}'
            warn(str(entry.problem(cause)))
        if entry.section == DEFAULT:
            defaults[entry.key] = entry
        elif entry.section == GROUP and entry.key in _BY_NAME:
            last, ours[entry.key] = ours.get(entry.key, entry), entry
            if last.path == entry.path and last.value != entry.value:
                cause = f"{entry.key} is set differently on line {last.line}; this one counts"
                warn(str(entry.problem(cause)))
    return {name: _value_or_default(name, ours, defaults, warn) for name in _OPTIONS}


def _entries(conf: Any) -> Iterator[Entry]:
    for path in _files(conf):
        try:
            yield from inifile.parse(read_text(path, inifile.MAX_BYTES), str(path))
        except ConfigError as error:
            LOG.warning("%s; l2-scanner takes no option from this file", error)


def _files(conf: Any) -> Iterator[Path]:
    """Yield the files in the order of the command line, which oslo.config does not tell."""
    words = (word.split("=", 1)[-1] if word.startswith("--") else word for word in sys.argv)
    places = {word: place for place, word in enumerate(words)}
    for name in sorted([*conf.config_file, *conf.config_dirs], key=lambda n: places.get(n, 0)):
        path = Path(name).expanduser()
        yield from sorted(path.glob("*.conf")) if path.is_dir() else [path]


def _advice(entry: Entry) -> str | None:
    """Say what is wrong with an entry that looks like ours, and does not count."""
    if entry.section == GROUP:
        if entry.key in _OPTIONS:
            return None
        if close := inifile.suggestion(entry.key, _OPTIONS, 0.75):
            return f'did you mean "{close}"?'
        return f"under Neutron it reads only {', '.join(_OPTIONS)}"
    is_near = inifile.suggestion(entry.section, [GROUP], 0.75)
    if is_near or (entry.section in (DEFAULT, "agent") and entry.key in _OPTIONS):
        return f"it belongs in [{GROUP}]"
    return None


def _value_or_default(
    name: str, ours: dict[str, Entry], defaults: dict[str, Entry], warn: Callable[[str], None]
) -> Any:
    try:
        return _value(name, ours, defaults)
    except ConfigError as error:
        problem = error
    except (cfg.Error, ValueError, RecursionError) as error:
        entry = ours.get(name)
        cause = options.why_invalid(_BY_NAME[name], entry, error)
        problem = entry.problem(cause) if entry else ConfigError(cause)
    default = _BY_NAME[name].default
    warn(f"{problem}; l2-scanner uses its default, {options.show(default) or 'unset'}")
    return default


def _value(name: str, ours: dict[str, Entry], defaults: dict[str, Entry]) -> Any:
    """Have oslo.config convert one value, and follow its "$" references."""
    may_name_others = name in ours and "$" in ours[name].value
    entries = {
        (GROUP, key): inifile.clean(entry, key in inifile.LISTS)
        for key, entry in ours.items()
        if key == name or may_name_others
    }
    conf = cfg.ConfigOpts()
    group = copy.deepcopy(_BY_NAME)
    # They go in as defaults. SELinux would deny the agent the scratch file that `loading` uses.
    for entry in dollars.prepare(conf, entries, defaults).values():
        if entry.section == DEFAULT:
            conf.set_default(entry.key, entry.value)
        elif entry.value:
            group[entry.key].default = entry.value
    conf.register_opts(list(group.values()), GROUP)
    conf([], default_config_files=[], default_config_dirs=[])
    return conf[GROUP][name]
