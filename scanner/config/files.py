"""Reads the config files, and tells whose they are. It does without oslo, which is slow to load."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scanner.config import inifile
from scanner.config.inifile import DEFAULT, MAX_BYTES, Entry
from scanner.config.textfile import problem, read_text

PROJECT = "l2-scanner"
Sources = Sequence[tuple[str, str]]  # each a ("file" or "dir", path)

_NEUTRONS_NAMES = re.compile(r"neutron\.conf|ml2_conf\.ini|(linuxbridge|macvtap)_agent\.ini")
_NEUTRONS_SECTIONS = {"agent", "linux_bridge", "macvtap", "ml2", "securitygroup", "vxlan"}
_NEUTRONS_KEYS = {"core_plugin", "transport_url"}
# The standalone agent may share neutron.conf, and then has one of these in [scanner].
_STANDALONE_FILES = {"ports_file", "state_file", "events_file"}
_STANDALONE_KEYS = {"prefixes", "netns", "host", "attach_grace", "metrics_port", "metrics_host"}


class Files(NamedTuple):
    paths: list[str]
    entries: list[list[Entry]]  # each file's, as they were written

    @property
    def every_entry(self) -> list[Entry]:
        return [entry for each in self.entries for entry in each]

    @property
    def defaults(self) -> dict[str, Entry]:
        """The last entry for each key of [DEFAULT]."""
        return {entry.key: entry for entry in self.every_entry if entry.section == DEFAULT}

    @property
    def are_neutrons(self) -> bool:
        """Tell whether they are for Neutron's agent, and not for the standalone one."""
        entries = self.every_entry
        ours = {entry.key for entry in entries if entry.section == "scanner"}
        if ours & _STANDALONE_FILES:
            return False
        if any(entry.key == "extensions" and "l2_scanner" in entry.value for entry in entries):
            return True
        has_marks = any(_NEUTRONS_NAMES.fullmatch(Path(path).name) for path in self.paths) or any(
            entry.section in _NEUTRONS_SECTIONS or entry.key in _NEUTRONS_KEYS for entry in entries
        )
        return has_marks and not ours & _STANDALONE_KEYS


def read(sources: Sources) -> Files:
    """Read `sources` in order. Without any, it looks for l2-scanner.conf as oslo.config does."""
    paths = _paths(sources)
    return Files(paths, [inifile.parse(read_text(p, MAX_BYTES, pipes=True), p) for p in paths])


def _paths(sources: Sources) -> list[str]:
    if not sources:
        from oslo_config import cfg

        return list(cfg.find_config_files(PROJECT, PROJECT))
    files = []
    for kind, path in sources:
        path = os.path.expanduser(path)
        if kind == "file":
            files.append(path)
        elif os.path.isdir(path):
            files += sorted(map(str, Path(path).glob("*.conf")))
        else:
            raise problem(path, None, "not a directory")
    return files
