"""The flags of `status`."""

from __future__ import annotations

import argparse
import re

from scanner.core.errors import ConfigError
from scanner.core.text import printable


def add_arguments(command: argparse.ArgumentParser) -> None:
    formats = command.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument(
        "--prometheus", action="store_true", help="print metrics for the textfile collector"
    )
    formats.add_argument(
        "--alive",
        action="store_true",
        help="under Neutron: exit with 1 only if the agent is stopped or hung",
    )
    command.add_argument(
        "--check", action="store_true", help="exit with 1 and the reason unless all is sound"
    )
    command.add_argument(
        "--wait",
        type=_seconds,
        metavar="SECONDS",
        help="under Neutron, with --check or --alive: ask again for so long, until it passes",
    )
    command.add_argument(
        "ports",
        nargs="*",
        metavar="PORT",
        help="only these taps or port ids; under Neutron also the start of an id, an IP address, "
        "a MAC or a server's id",
    )


def check(args: argparse.Namespace) -> None:
    if args.wait is not None and not (args.check or args.alive):
        raise ConfigError("--wait needs --check or --alive")
    if args.alive and (args.check or args.ports):
        raise ConfigError("--alive is about the agent alone, so it takes no --check and no PORT")


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)? ?s?", text):
        raise argparse.ArgumentTypeError(f'"{printable(text)}" is not a number of seconds')
    return float(text.rstrip("s"))
