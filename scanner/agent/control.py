"""Asks the standalone agent, on the socket beside its state file."""

from __future__ import annotations

import time
from pathlib import Path

from scanner import control
from scanner.agent.journal.lock import is_held
from scanner.control import Message, NoAgentError
from scanner.core.errors import ScannerError
from scanner.core.text import printable
from scanner.wakeup import Deadline

_ASK_AGAIN_SECONDS = 0.05


def socket_of(state_file: Path) -> Path:
    return Path(f"{state_file}.sock")


def ask(state_file: Path, question: Message, timeout: float) -> Message:
    """Return the answer of the agent that runs on `state_file`."""
    deadline, where = Deadline(timeout), f"state file {printable(state_file)}"
    while True:
        try:
            return control.ask(socket_of(state_file.resolve()), question, timeout, where)
        except NoAgentError:
            if not is_held(state_file.resolve()):
                raise
        # It is starting or stopping, or has yet to miss its socket.
        if not deadline.left():
            raise ScannerError(f"an agent holds {where}, but does not answer on its socket")
        time.sleep(_ASK_AGAIN_SECONDS)
