"""`wait`, which follows the journal of a running agent."""

from __future__ import annotations

import argparse
import logging
import subprocess
import threading
from pathlib import Path

from scanner.agent import control
from scanner.agent.agent import LEAST_PATIENCE
from scanner.config.loading import Config
from scanner.core.errors import ScannerError
from scanner.core.ports import normalize_id
from scanner.core.text import describe, printable
from scanner.notify import Event, Waiter

LOG = logging.getLogger(__name__)

_LONG_POLL = 5.0


def wait(config: Config, args: argparse.Namespace) -> int:
    path = Path(config.scanner.state_file)
    patience = max(args.timeout, LEAST_PATIENCE)
    position = control.ask(path, {"ask": "position", "timeout": patience}, patience)
    names, steps = set(map(normalize_id, args.device)), args.event or ["plugged"]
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
