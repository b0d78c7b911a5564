"""Reads the few options of Neutron's agent that decide the switch, just as Neutron will.

Stock oslo.config ignores or misreads much in silence. So what it makes of the files is held
against what `inifile` makes of them, which is what their writer meant.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oslo_config import cfg

from scanner.config import inifile
from scanner.config.files import Files
from scanner.config.inifile import DEFAULT, Entry
from scanner.core.errors import ConfigError
from scanner.core.text import describe

_OPTIONS: dict[str, list[Any]] = {
    "agent": [cfg.ListOpt("extensions", default=[]), cfg.StrOpt("root_helper", default="sudo")],
    "securitygroup": [
        cfg.StrOpt("firewall_driver"),
        cfg.BoolOpt("enable_security_group", default=True),
        cfg.BoolOpt("enable_ipset", default=True),
    ],
    "linux_bridge": [
        cfg.ListOpt("physical_interface_mappings", default=[]),
        cfg.ListOpt("bridge_mappings", default=[]),
    ],
    "macvtap": [cfg.ListOpt("physical_interface_mappings", default=[])],
    "vxlan": [cfg.BoolOpt("enable_vxlan", default=True), cfg.IPOpt("local_ip")],
    "privsep": [cfg.StrOpt("helper_command")],
}
_OTHER_AGENTS = "ovs", "ovn", "sriov_nic"  # their sections have some of the same keys
_EVERYONES_KEYS = {"helper_command"}


class AgentOptions:
    def __init__(self, files: Files) -> None:
        self.mistakes: list[str] = []
        self._entries = files.every_entry
        self._values: dict[tuple[str, str], Any] = {}
        conf = cfg.ConfigOpts()
        for section, options in _OPTIONS.items():
            conf.register_opts(options, section)
        # A value may name any of these with a "$".
        conf.register_opts([cfg.StrOpt(key) for key in files.defaults if _is_a_plain_key(key)])
        try:
            conf([f"--config-file={path}" for path in files.paths], default_config_dirs=[])
        except (cfg.Error, UnicodeError) as error:
            raise ConfigError(f"Neutron cannot read its files: {describe(error)}") from None
        for section, options in _OPTIONS.items():
            for option in options:
                self._take(conf, section, option)

    def __getitem__(self, place: tuple[str, str]) -> Any:
        return self._values[place]

    def entries(self, section: str, key: str) -> list[Entry]:
        """Return those that are meant to set an option. The last one counts."""
        return [entry for entry in self._entries if (entry.section, entry.key) == (section, key)]

    def _take(self, conf: cfg.ConfigOpts, section: str, option: Any) -> None:
        key, entries = option.dest, self.entries(section, option.dest)
        try:
            value = self._values[section, key] = conf[section][key]
        except (cfg.Error, ValueError, RecursionError) as error:
            self._values[section, key] = option.default
            cause = f"Neutron cannot read {key}: {describe(error).rpartition('is not valid: ')[2]}"
            self.mistakes.append(str(entries[-1].problem(cause)) if entries else cause)
            return
        if entries and not _is_as_meant(option, entries[-1], value):
            shown = ",".join(value) if isinstance(value, list) else value or ""
            advice = f'write "{key} = …" in [{section}] just so, with no indent and no comment'
            self.mistakes.append(str(entries[-1].problem(f'Neutron reads "{shown}"; {advice}')))
        elif not entries and key not in _EVERYONES_KEYS:
            self.mistakes += self._misplaced(section, key)

    def _misplaced(self, section: str, key: str) -> Iterator[str]:
        own = {name: [option.dest for option in _OPTIONS[name]] for name in _OPTIONS}
        for entry in self._entries:
            if entry.key in own.get(entry.section, ()) or entry.section in _OTHER_AGENTS:
                continue
            is_misspelt = entry.section == section and inifile.suggestion(entry.key, [key], 0.85)
            # Two sections have physical_interface_mappings, and the nearer one is meant.
            homes = [name for name in own if entry.key == key and key in own[name]]
            is_misplaced = homes and inifile.suggestion(entry.section, homes, 0) == section
            if is_misspelt or (is_misplaced and (entry.section, key) != (DEFAULT, "local_ip")):
                cause = f'Neutron ignores "{entry.key}" in [{entry.section}]'
                yield str(entry.problem(f'{cause}; it reads "{key}" in [{section}]'))


def _is_a_plain_key(key: str) -> bool:
    return key.isidentifier() and key not in (
        *_OPTIONS,
        "config_file",
        "config_dir",
        "config_source",
    )


def _is_as_meant(option: Any, entry: Entry, value: object) -> bool:
    try:
        meant = inifile.clean(entry, isinstance(option, cfg.ListOpt)).value
        return "$" in meant or not meant or bool(option.type(meant) == value)
    except (ConfigError, ValueError):
        return False
