"""Reads `[scanner]` from the config files of Neutron's agent."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oslo_config import cfg

from scanner.config import options
from scanner.config.options import GROUP
from scanner.core.errors import ConfigError
from scanner.core.text import describe, printable

LOG = logging.getLogger(__name__)

RETRY_OPTIONS = ("max_attempts", "retry_delay", "cooldown")
_OPTIONS = (*RETRY_OPTIONS, "receive_buffer", "max_rpcs")


def read(conf: Any = cfg.CONF) -> dict[str, Any]:
    """Return the options that count under Neutron, and warn of each key that will not."""
    conf.register_opts([option for option in options.OPTIONS if option.name in _OPTIONS], GROUP)
    for path, section, key in _keys(conf):
        if advice := _advice(section, key):
            where = printable(f'{path}: "{key}" in [{section}]')
            LOG.warning("%s is ignored by l2-scanner; %s", where, advice)
    try:
        return {name: conf[GROUP][name] for name in _OPTIONS}
    except (cfg.Error, ValueError) as error:
        raise ConfigError(describe(error)) from None


def _keys(conf: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the file, section and key of each entry, as oslo.config has read them."""
    in_folders = (path for name in conf.config_dirs for path in sorted(Path(name).glob("*.conf")))
    for path in [*(Path(name).expanduser() for name in conf.config_file), *in_folders]:
        sections: dict[str, dict[str, list[str]]] = {}
        try:
            cfg.ConfigParser(str(path), sections).parse()
        except (OSError, ValueError, cfg.ParseError):  # changed since the agent read it
            continue
        yield from ((str(path), section, key) for section in sections for key in sections[section])


def _advice(section: str, key: str) -> str | None:
    """Say what is wrong with an entry that oslo.config passes over in silence."""
    spelled = key.strip().lower().replace("-", "_").replace(" ", "_")
    if section.lower() == GROUP:
        if key in _OPTIONS:
            return None
        if close := difflib.get_close_matches(spelled, _OPTIONS, 1, 0.75):
            return f'did you mean "{close[0]}"?'
        return f"under Neutron it reads only {', '.join(_OPTIONS)}"
    is_near = difflib.get_close_matches(section.strip().lower(), [GROUP], 1, 0.75)
    if is_near or (section.lower() in ("default", "agent") and spelled in _OPTIONS):
        return f"it belongs in [{GROUP}]"
    return None
