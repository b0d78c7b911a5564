"""Finds Neutron's `state_path` in its config files, without Neutron."""

from __future__ import annotations

import os
from pathlib import Path

from scanner.config import inifile
from scanner.config.inifile import DEFAULT, Entry

_KEY, _NEUTRONS_DEFAULT = "state_path", "/var/lib/neutron"


def state_path(defaults: dict[str, Entry]) -> Path:
    """`defaults` has the last entry for each key of [DEFAULT]."""
    if path := os.environ.get("OS_DEFAULT__STATE_PATH"):  # oslo.config lets it win
        return Path(path)
    if _KEY not in defaults:
        return Path(_NEUTRONS_DEFAULT)
    own = inifile.clean(defaults[_KEY], is_list=False)
    return _with_references(own, defaults) if "$" in own.value else Path(own.value)


def _with_references(own: Entry, defaults: dict[str, Entry]) -> Path:
    from oslo_config import cfg  # it takes longer to load than all the rest of `status`

    from scanner.config import dollars

    conf = cfg.ConfigOpts()
    conf.register_opt(cfg.StrOpt(_KEY, default=_NEUTRONS_DEFAULT))
    for entry in dollars.prepare(conf, {(DEFAULT, _KEY): own}, defaults).values():
        conf.set_default(entry.key, entry.value)
    conf([], default_config_files=[], default_config_dirs=[])
    try:
        return Path(conf[_KEY])
    except (cfg.Error, RecursionError):
        raise defaults[_KEY].problem(f"{_KEY}: {dollars.RULE}") from None
