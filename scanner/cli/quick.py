"""Runs a plain `status` on Neutron's files without loading oslo or the other commands.

Loading those is most of its time, and on a host in a burst the CPU is short.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from scanner.cli import statusflags
from scanner.config import files


class _NotPlainError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _NotPlainError


def parse(argv: Sequence[str]) -> tuple[files.Files, argparse.Namespace] | None:
    """Return None for any other command line. The whole parser then takes it, or says why not."""
    if list(argv[:1]) != ["status"] or "--" in argv:
        return None
    parser = _Parser(add_help=False, allow_abbrev=False)
    statusflags.add_arguments(parser)
    parser.add_argument(
        "--config-file", dest="sources", action="append", type=lambda p: ("file", p)
    )
    parser.add_argument("--config-dir", dest="sources", action="append", type=lambda p: ("dir", p))
    try:
        args = parser.parse_args(argv[1:])
    except _NotPlainError:
        return None
    # A pipe can be read only once.
    if not args.sources or not all(os.path.isfile(p) or os.path.isdir(p) for _, p in args.sources):
        return None
    read = files.read(args.sources)
    return (read, args) if read.are_neutrons else None
