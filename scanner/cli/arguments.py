"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from oslo_config import types

import scanner
from scanner.cli import check, daemon, observe, status, wait
from scanner.cli.demo import plays
from scanner.config import options
from scanner.config.loading import PROJECT, Config
from scanner.config.logoptions import LOG_FLAGS
from scanner.config.sample import sample
from scanner.core.text import printable
from scanner.notify.event import FAILED, PLUGGED, UNPLUGGED


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the arguments, with `sources` and `log_flags` for `config.load`."""
    # argparse's own treatment of "--" differs between Python releases.
    ours, command = list(argv), None
    if "--" in ours:
        ours, command = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    sources: list[tuple[str, str]] = []
    log_flags: list[str] = []
    parser = _parser(_oslo_flags(sources, log_flags))
    args = parser.parse_args(ours)
    if command is not None and args.name != "wait":
        parser.error('only "wait" takes a command after --')
    args.sources, args.log_flags, args.command = sources, log_flags, command or []
    return args


def _sample_config(config: Config, args: argparse.Namespace) -> int:
    print(sample(), end="")
    return 0


def _trace(config: Config, args: argparse.Namespace) -> int:
    from scanner.cli.trace.command import trace  # its imports would slow down every command

    return trace(config, args)


def _parser(oslo: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROJECT,
        usage=f"{PROJECT} COMMAND [options]",
        description="Says why a VM has no network, and tells of every plug and unplug of a tap.",
        epilog="Exit codes: 0 done, 1 failed or timed out, 2 wrong usage or config.",
        parents=[oslo],
    )
    parser.add_argument("--version", action="version", version=f"{PROJECT} {scanner.__version__}")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True, prog=PROJECT)

    def add(name: str, run: Any, text: str, usage: str = "[options]") -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=text, description=text, usage=f"{PROJECT} {name} {usage}", parents=[oslo]
        )
        command.set_defaults(run=run)
        return command

    # Neutron's operators come first.
    status.add_arguments(
        add("status", status.status, "say why a port has no network", "[options] [PORT ...]")
    )
    command = add("trace", _trace, "show where a port's packets are dropped", "[options] PORT")
    command.add_argument(
        "port",
        metavar="PORT",
        help="a port's id or the start of it, its tap, IP address or MAC, or its server's id",
    )
    command.add_argument(
        "--seconds",
        type=_seconds,
        default=10.0,
        metavar="N",
        help="how long to watch (default: 10); Ctrl-C ends it sooner, and 0 waits for that",
    )
    command.add_argument("--json", action="store_true", help="print one JSON object at the end")
    add("check-config", check.check_config, "check the config files; it changes nothing")
    add("demo", plays.demo, "play the known races in a throwaway namespace")
    for command in (
        add("list", observe.list_devices, "print the devices that exist now"),
        add("watch", observe.watch, "print scans and events as they happen; only reads"),
    ):
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument(
            "--prefix",
            action="append",
            metavar="P",
            help="take links whose name starts with P (default: tap); repeatable; '*' takes all",
        )
        command.add_argument(
            "--kind",
            action="extend",
            type=lambda text: text.split(","),
            metavar="K",
            help="take links of kind K, such as tun or veth, of any name unless a prefix is "
            "given; repeatable",
        )
        command.add_argument("--netns", metavar="NS", help="a network namespace's name or path")
    add("agent", daemon.run_agent, "without Neutron: wire ports and report their events")
    command = add(
        "wait",
        wait.wait,
        "register with the running agent, run a command, and wait for the events",
        "--device D [options] [-- CMD ...]",
    )
    command.add_argument(
        "--event",
        action="extend",
        type=_events,
        metavar="E",
        help="plugged (the default), unplugged or failed; several must come in order",
    )
    command.add_argument(
        "--device", action="append", required=True, metavar="D", help="or a port id; repeatable"
    )
    command.add_argument(
        "--timeout",
        type=_seconds,
        default=300.0,
        metavar="S",
        help="seconds to wait once the command has ended (default: 300)",
    )
    add("sample-config", _sample_config, "print a config file with every option")
    return parser


def _oslo_flags(sources: list[tuple[str, str]], log_flags: list[str]) -> argparse.ArgumentParser:
    """Return oslo's usual flags, which work before and after the command's name."""

    class Collect(argparse.Action):
        def __call__(self, parser: Any, args: Any, value: Any, flag: Any = None) -> None:
            if self.const:
                sources.append((self.const, value))
            else:
                log_flags.append(flag if self.nargs == 0 else f"{flag}={value}")

    parser = argparse.ArgumentParser(add_help=False)
    group = parser.add_argument_group("oslo.config and oslo.log")

    def add(*flags: str, **how: Any) -> None:
        group.add_argument(*flags, action=Collect, default=argparse.SUPPRESS, **how)

    files = "on a Neutron host, its neutron.conf; repeatable, and later files win"
    add("--config-file", const="file", metavar="F", help=files)
    add("--config-dir", const="dir", metavar="DIR", help="read DIR/*.conf in order")
    shown = {
        "debug": "log in detail, such as every scan",
        "log-file": "log here, not to stderr; oslo.log's other flags work too",
    }
    for option in LOG_FLAGS:
        flags = [f"--{option.name}", *([f"-{option.short}"] if option.short else [])]
        text = shown.get(option.name, argparse.SUPPRESS)
        if isinstance(option.type, types.Boolean):
            add(*flags, nargs=0, help=text)
            add(f"--no{option.name}", nargs=0, help=argparse.SUPPRESS)
        else:
            add(*flags, metavar="F", help=text)
    return parser


def _events(text: str) -> list[str]:
    events = [word.strip().lower() for word in text.split(",")]
    if not {PLUGGED, UNPLUGGED, FAILED}.issuperset(events):
        raise argparse.ArgumentTypeError(f'"{printable(text)}" is not plugged, unplugged or failed')
    return events


def _seconds(text: str) -> Any:
    try:
        return options.seconds(0)(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
