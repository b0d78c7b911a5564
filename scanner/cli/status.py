"""`status`, which asks Neutron's agent or the standalone one, or else reads the state file."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
from pathlib import Path
from typing import Any

from scanner.agent import control
from scanner.agent.agent import LEAST_PATIENCE
from scanner.agent.journal import statefile
from scanner.agent.journal.lock import is_held
from scanner.agent.status import port_rows
from scanner.cli import neutronstatus, statusflags
from scanner.cli.terminal import table
from scanner.config.loading import Config
from scanner.config.options import GROUP
from scanner.config.statepath import state_path
from scanner.control import NoAgentError
from scanner.core.errors import ConfigError, ScannerError
from scanner.core.ports import normalize_id
from scanner.core.text import printable

add_arguments = statusflags.add_arguments


def status(config: Config, args: argparse.Namespace) -> int:
    statusflags.check(args)
    path = Path(config.scanner.state_file).resolve()
    is_standalone = os.path.exists(path) or os.path.exists(control.socket_of(path))
    # A state file that no config names may only be left from a try of the standalone agent.
    if (GROUP, "state_file") not in config.entries and not is_held(path):
        folder = state_path(config.defaults)
        if is_standalone:
            with contextlib.suppress(ScannerError):
                is_standalone = not neutronstatus.sockets(folder)
        if not is_standalone and (os.path.exists(folder) or "state_path" in config.defaults):
            return neutronstatus.status(folder, args)
    if args.prometheus:
        raise ConfigError(
            "--prometheus is for Neutron's agent; the standalone one has metrics_port"
        )
    if args.alive or args.wait is not None:
        advice = "give its neutron.conf with --config-file"
        raise ConfigError(f"--alive and --wait are for Neutron's agent; {advice}")
    try:
        report = control.ask(path, {"ask": "status"}, LEAST_PATIENCE)
    except NoAgentError as error:
        report = _from_state_file(path, str(error))
    unknown: set[str] = set()
    if args.ports:
        asked = set(map(normalize_id, args.ports))
        report["ports"] = [
            row for row in report["ports"] if asked & {row["device"], row["port_id"]}
        ]
        unknown = asked.difference(*((row["device"], row["port_id"]) for row in report["ports"]))
        report["errors"] += [f"{name} is neither a bound port nor a device" for name in unknown]
    unwell = ("retrying", "failed", *(("waiting", "down", "unbound") if args.ports else ()))
    reasons = [
        f"{row['device']}: {row['why']}" for row in report["ports"] if row["state"] in unwell
    ]
    why = next(iter([*report["errors"], *reasons]), None) if args.check else None
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(neutronstatus.verdict(why) if args.check else _for_people(report, args.ports))
    return 0 if report["running"] and not (unknown or why) else 1


def _from_state_file(path: Path, why: str) -> dict[str, Any]:
    """Return a report of the usual shape from the state file alone."""
    report: dict[str, Any] = {"running": False, "pid": None, "seq": None, "unsaved_events": 0}
    report.update(errors=[why], scanner={}, counters={}, sinks=[], ports=[])
    if not os.path.exists(path):  # none ever ran
        report["errors"].append("for Neutron's agent, give its neutron.conf with --config-file")
    try:
        contents = statefile.load(path)
    except ScannerError as error:
        report["errors"].append(str(error))
    else:
        report.update(seq=contents.head, ports=port_rows(contents.states, {}, {}, 0))
    return report


def _for_people(report: dict[str, Any], asked: list[str]) -> str:
    lines = []
    if report["running"]:
        overflows = report["scanner"]["overflows"]
        lines.append(
            f"agent: running, pid {report['pid']}, seq {report['seq']}, overflows {overflows}"
        )
    lines += [f"error: {printable(error)}" for error in report["errors"]]
    for sink in report["sinks"]:
        lost = f", {sink['lost']} lost" if sink["lost"] else ""
        error = f": {printable(sink['error'])}" if sink["error"] else ""
        lines.append(f"sink '{sink['name']}': {sink['backlog']} events behind{lost}{error}")
    counts = collections.Counter(row["state"] for row in report["ports"])
    summary = ", ".join(f"{count} {state}" for state, count in sorted(counts.items())) or "none"
    which = " asked for" if asked else ""
    when = "" if report["running"] else ", as last reported"
    lines.append(f"ports{which}{when}: {summary}")
    if report["ports"]:
        rows = sorted(report["ports"], key=lambda row: row["state"] == "plugged")
        cells = ((row["device"], row["port_id"], row["state"], row["why"]) for row in rows)
        lines += ["", table(("DEVICE", "PORT", "STATE", "WHY"), cells)]
    return "\n".join(lines)
