"""`status` and `wait`, which ask a running agent."""

from __future__ import annotations

import argparse
import collections
import json
import logging
import os
import subprocess
import threading
from pathlib import Path
from typing import Any

from scanner.agent import control, statefile
from scanner.agent.agent import LEAST_PATIENCE
from scanner.agent.port import canonical
from scanner.agent.status import port_rows
from scanner.cli.terminal import table
from scanner.config.loading import Config
from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable
from scanner.notify import Event, Waiter

LOG = logging.getLogger(__name__)

_LONG_POLL = 5.0
_UNDER_NEUTRON = (
    "this command asks only the standalone agent. If l2-scanner runs inside Neutron's agent here, "
    "see the scanner_* entries of `openstack network agent show`, and that agent's log"
)


def status(config: Config, args: argparse.Namespace) -> int:
    path = Path(config.scanner.state_file).resolve()
    try:
        report = control.ask(path, {"ask": "status"}, LEAST_PATIENCE)
    except control.NoAgentError as error:
        report = _last_words(path, str(error))
    unknown: set[str] = set()
    if args.ports:
        asked = set(map(canonical, args.ports))
        report["ports"] = [
            row for row in report["ports"] if asked & {row["device"], row["port_id"]}
        ]
        unknown = asked.difference(*((row["device"], row["port_id"]) for row in report["ports"]))
        report["errors"] += [f"{name} is neither a bound port nor a device" for name in unknown]
    print(json.dumps(report, indent=2) if args.json else _for_people(report, args.ports))
    return 0 if report["running"] and not unknown else 1


def _last_words(path: Path, why: str) -> dict[str, Any]:
    """Return a report of the usual shape from the state file alone."""
    report: dict[str, Any] = {"running": False, "pid": None, "seq": None, "unsaved_events": 0}
    report.update(errors=[why], scanner={}, counters={}, sinks=[], ports=[])
    if not os.path.exists(path):  # none ever ran
        report["errors"].append(_UNDER_NEUTRON)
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
        trouble = f", {sink['lost']} lost" * bool(sink["lost"])
        trouble += f": {printable(sink['error'])}" * bool(sink["error"])
        lines.append(f"sink '{sink['name']}': {sink['backlog']} events behind{trouble}")
    counts = collections.Counter(row["state"] for row in report["ports"])
    summary = ", ".join(f"{count} {state}" for state, count in sorted(counts.items())) or "none"
    which = " asked for" * bool(asked) + ", as last reported" * (not report["running"])
    lines.append(f"ports{which}: {summary}")
    if report["ports"]:
        rows = sorted(report["ports"], key=lambda row: row["state"] == "plugged")
        cells = ((row["device"], row["port_id"], row["state"], row["why"]) for row in rows)
        lines += ["", table(("DEVICE", "PORT", "STATE", "WHY"), cells)]
    return "\n".join(lines)


def wait(config: Config, args: argparse.Namespace) -> int:
    path = Path(config.scanner.state_file)
    patience = max(args.timeout, LEAST_PATIENCE)
    position = control.ask(path, {"ask": "position", "timeout": patience}, patience)
    names, steps = set(map(canonical, args.device)), args.event or ["plugged"]
    if position["bound"] is not None:
        for name in sorted(names.difference(position["bound"])):
            LOG.warning("%s is not a bound port yet; is the name right?", printable(name))
    if not args.command and steps[0] == "plugged":
        for name in sorted(names.intersection(position["plugged"])):
            LOG.warning("%s is plugged already; only its next plugged counts", printable(name))
    waiter = Waiter(position["plugged"])
    done = threading.Event()
    events: list[Event] = []
    try:
        with waiter.expect(args.device, steps, args.timeout) as events:
            # Nothing is missed meanwhile: the journal is read from the position on.
            reader = (path, position["seq"], waiter, done)
            threading.Thread(target=_follow, args=reader, daemon=True).start()
            _run(args.command)
    finally:
        done.set()
        for event in events:
            print(event.to_json(), flush=True)
    return 0


def _follow(path: Path, after: int, waiter: Waiter, done: threading.Event) -> None:
    trouble = None
    while not done.is_set():
        was_away, trouble = trouble, None
        try:
            question = {"ask": "events", "after": after, "timeout": _LONG_POLL}
            for fields in control.ask(path, question, 2 * _LONG_POLL)["events"]:
                waiter.notify(Event(**fields))
                after = fields["seq"]
        except ScannerError as error:  # it may be restarting
            trouble = str(error)
            done.wait(0.02)
        if trouble and not was_away:  # out here, or oslo.log would repeat the exception
            LOG.warning("%s; waiting for it to come back", trouble)


def _run(command: list[str]) -> None:
    if not command:
        return
    try:
        code = subprocess.run(command, check=False).returncode
    except OSError as error:
        raise ScannerError(f"cannot run {printable(command[0])}: {describe(error)}") from None
    if code:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        raise ScannerError(f"{printable(command[0])} {how}; not waiting")
