"""Config files and flags in, a checked oslo.config object out."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

from oslo_config import cfg, types
from oslo_log import log

from scanner.config import dollars, files, inifile, options
from scanner.config.inifile import DEFAULT, Entry
from scanner.config.logoptions import LOG_FLAGS, LOG_OPTIONS
from scanner.config.options import GROUP
from scanner.core.errors import ConfigError
from scanner.core.scope import check_covers_ports
from scanner.core.text import describe, printable

PROJECT = files.PROJECT

_LOG_KEYS = {"logfile", "logdir", "log_config", *(option.dest for option in LOG_OPTIONS)}
_KEYS = [option.name for option in options.OPTIONS]


@dataclasses.dataclass
class Config:
    conf: cfg.ConfigOpts
    entries: dict[tuple[str, str], Entry]  # the last word on each section and key
    files: list[str]
    defaults: dict[str, Entry]  # all of [DEFAULT], as it was written

    @property
    def scanner(self) -> Any:
        return self.conf[GROUP]

    @property
    def scope(self) -> dict[str, Any]:
        """The arguments that say which links to scan."""
        prefixes = self.scanner.prefixes
        return {
            "prefixes": None if prefixes == ["*"] else tuple(prefixes),
            "netns": self.scanner.netns,
            "receive_buffer": self.scanner.receive_buffer,
        }

    @property
    def tuning(self) -> dict[str, Any]:
        names = "attach_grace", "max_attempts", "retry_delay", "cooldown"
        return {name: self.scanner[name] for name in names}

    def problem(self, section: str, key: str, cause: str) -> ConfigError:
        entry = self.entries.get((section, key))
        return entry.problem(cause) if entry else ConfigError(printable(cause))

    def check(self, section: str, known: Iterable[Any]) -> None:
        """Read each option now; oslo.config would complain only on first use."""
        for option in known:
            try:
                (self.conf if section == DEFAULT else self.conf[section])[option.dest]
            except (cfg.Error, ValueError, RecursionError) as error:
                cause = options.why_invalid(option, self.entries.get((section, option.dest)), error)
                raise self.problem(section, option.dest, cause) from None


def load(sources: files.Sources, flags: Sequence[str] = ()) -> Config:
    """Read `sources` in order; `flags` are oslo.log's."""
    return from_files(files.read(sources), flags)


def from_files(read: files.Files, flags: Sequence[str] = (), only: str | None = None) -> Config:
    """With `only`, every key but that one of `[scanner]` is passed over."""
    entries: dict[tuple[str, str], Entry] = {}
    sections, defaults = {GROUP, "nova"}, read.defaults
    for raw in read.entries:
        kept = [entry for entry in raw if not only or (entry.section, entry.key) == (GROUP, only)]
        entries.update(_clean(kept, sections))
    conf = cfg.ConfigOpts()
    log.register_options(conf)
    conf.register_opts(options.OPTIONS, GROUP)
    entries = dollars.prepare(conf, entries, defaults)
    with _scratch_file() as file:
        for entry in entries.values():
            if entry.value or entry.key == "prefixes":  # "key =" leaves an option unset
                file.write(f'[{entry.section}]\n{entry.key} = "{entry.value}"\n')
        file.flush()
        arguments = ["--config-file", f"/proc/self/fd/{file.fileno()}", *flags]
        config = Config(conf, entries, read.paths, defaults)
        # oslo.config would check the options that are also flags, and exit by itself.
        _check_flag_options(entries)
        try:
            conf(arguments, PROJECT, PROJECT, default_config_files=[], default_config_dirs=[])
        except (cfg.Error, RecursionError) as error:
            stray = (e for e in entries.values() if e.section == DEFAULT and "$" in e.value)
            key = next((entry.key for entry in stray), "a flag")
            raise config.problem(
                DEFAULT, key, f"{key}: {dollars.RULE} ({describe(error)})"
            ) from None
    config.check(DEFAULT, (option for option in LOG_OPTIONS if option.dest in conf))
    config.check(GROUP, options.OPTIONS)
    _anchor_paths(config)
    if config.scanner.ports_file:
        try:
            check_covers_ports(config.scope["prefixes"])
        except ConfigError as error:
            raise config.problem(GROUP, "prefixes", str(error)) from None
    return config


def _scratch_file() -> IO[str]:
    # oslo.config reads only files, and one in memory works on a full disk too.
    if hasattr(os, "memfd_create"):  # not in a Python built against an old glibc
        return open(os.memfd_create("config"), "w", errors="replace")
    return tempfile.TemporaryFile("w", errors="replace")


def _clean(raw: list[Entry], sections: set[str]) -> dict[tuple[str, str], Entry]:
    """Return the entries of `sections`, which grows by the one that auth_section names."""
    entries: dict[tuple[str, str], Entry] = {}
    sections.update(e.value.lower() for e in raw if (e.section, e.key) == ("nova", "auth_section"))
    for entry in raw:
        _check_key(entry)
        # The file may be neutron.conf, whose other keys are not ours to judge.
        if entry.section in sections or (entry.section == DEFAULT and entry.key in _LOG_KEYS):
            entry = inifile.clean(entry, entry.key in inifile.LISTS)
            first = entries.setdefault((entry.section, entry.key), entry)
            if first.value != entry.value:
                raise entry.problem(f"{entry.key} is set differently on line {first.line}")
    return entries


def _check_key(entry: Entry) -> None:
    if entry.section == GROUP:
        if entry.key in _LOG_KEYS:
            raise entry.problem(f"{entry.key} belongs in [DEFAULT]")
        if entry.key not in _KEYS:
            close = inifile.suggestion(entry.key, _KEYS)
            hint = f'did you mean "{close}"?' if close else f"known are {', '.join(_KEYS)}"
            raise entry.problem(f'unknown key "{entry.key[:60]}" in [{GROUP}]; {hint}')
    elif entry.section == DEFAULT:
        if entry.key in _KEYS and entry.key != "host":  # Neutron has a host of its own
            raise entry.problem(f"{entry.key} belongs in [{GROUP}]")
    elif inifile.suggestion(entry.section[:60], [GROUP], 0.75):
        raise entry.problem(f"this is under [{entry.section}]; did you mean [{GROUP}]?")
    elif entry.section == "nova" and entry.key in _KEYS:  # appended to the sample's end
        raise entry.problem(f"{entry.key} belongs in [{GROUP}]")


def _check_flag_options(entries: dict[tuple[str, str], Entry]) -> None:
    for option in LOG_FLAGS:
        entry = entries.get((DEFAULT, option.dest))
        if entry and entry.value and isinstance(option.type, types.Boolean):
            try:
                option.type(entry.value)
            except ValueError:
                raise entry.problem(
                    f"{entry.key} = {entry.value}: expected true or false"
                ) from None


def _anchor_paths(config: Config) -> None:
    """Make paths absolute, so that `status` finds the agent from any directory."""
    owners: dict[str, str] = {}
    for name in options.PATHS:
        if value := config.scanner[name]:
            entry = config.entries.get((GROUP, name))
            base = os.path.dirname(entry.path) if entry else ""
            path = os.path.abspath(os.path.join(base, os.path.expanduser(value)))
            config.conf.set_override(name, path.replace("$", "$$"), GROUP)
            other = owners.setdefault(os.path.realpath(path), name)
            if other != name:
                raise config.problem(GROUP, name, f"{name} and {other} are the same file")
