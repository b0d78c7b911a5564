"""Finds Neutron's `state_path` in its config files, without Neutron."""

from __future__ import annotations

from pathlib import Path

from oslo_config import cfg

from scanner.config import dollars, inifile
from scanner.config.inifile import DEFAULT, Entry

_KEY, _NEUTRONS_DEFAULT = "state_path", "/var/lib/neutron"


def state_path(defaults: dict[str, Entry]) -> Path:
    """`defaults` has the last entry for each key of [DEFAULT]."""
    conf = cfg.ConfigOpts()
    conf.register_opt(cfg.StrOpt(_KEY, default=_NEUTRONS_DEFAULT))
    if _KEY in defaults:
        own = {(DEFAULT, _KEY): inifile.clean(defaults[_KEY], is_list=False)}
        for entry in dollars.prepare(conf, own, defaults).values():
            conf.set_default(entry.key, entry.value)
    conf([], default_config_files=[], default_config_dirs=[])
    try:
        return Path(conf[_KEY])
    except (cfg.Error, RecursionError):
        raise defaults[_KEY].problem(f"{_KEY}: {dollars.RULE}") from None
