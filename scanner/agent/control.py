"""The Unix socket beside the state file, on which a running agent answers questions.

A connection carries one JSON line each way. Nothing here changes the agent.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable

LOG = logging.getLogger(__name__)

Message = dict[str, Any]


class NoAgentError(ScannerError):
    """Nobody answers on the socket."""


@contextlib.contextmanager
def _address(state_file: Path) -> Iterator[str]:
    # Through the directory's descriptor, as a socket's path may hold only 107 bytes.
    folder = os.open(state_file.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{state_file.name}.sock"
    finally:
        os.close(folder)


def ask(state_file: Path, question: Message, timeout: float) -> Message:
    """Return the answer of the agent that runs on `state_file`."""
    where = f"state file {printable(state_file)}"
    try:
        with socket.socket(socket.AF_UNIX) as sock, _address(state_file.resolve()) as address:
            sock.settimeout(timeout)
            sock.connect(address)
            sock.sendall(json.dumps(question).encode() + b"\n")
            with sock.makefile("rb") as stream:
                answer: Message = json.loads(stream.readline())
    except (FileNotFoundError, ConnectionError, ValueError):
        raise NoAgentError(f"no agent is running on {where}") from None
    except socket.timeout:
        raise ScannerError(f"the agent on {where} gave no answer in {timeout:.3g} s") from None
    except OSError as error:
        raise ScannerError(f"cannot reach the agent on {where}: {describe(error)}") from None
    if "refused" in answer:
        raise ScannerError(printable(answer["refused"]))
    return answer


class ControlServer:
    """Answers each connection on a thread of its own. The caller holds the state's lock."""

    def __init__(self, state_file: Path, answer: Callable[[Message], Message]) -> None:
        self._state_file = state_file
        self._answer = answer
        self._closing = threading.Event()
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with _address(state_file) as address:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(address)
                self._socket.bind(address)
                os.chmod(address, 0o660)
            self._socket.listen(128)
        except OSError as error:
            LOG.error("status and wait cannot reach this agent: %s", describe(error))
        else:
            threading.Thread(target=self._accept, name="l2-scanner-control", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(OSError), _address(self._state_file) as address:
            self._socket.shutdown(socket.SHUT_RDWR)  # ends accept()
            os.unlink(address)
        self._socket.close()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                client, _ = self._socket.accept()
            except (OSError, EOFError, MemoryError):  # closed, or out of descriptors
                self._closing.wait(0.1)
            else:
                try:
                    threading.Thread(target=self._serve, args=(client,), daemon=True).start()
                except (RuntimeError, MemoryError):  # no thread now; the next client may get one
                    client.close()

    def _serve(self, client: socket.socket) -> None:
        try:
            with client, client.makefile("rb") as stream:
                client.settimeout(10)
                try:
                    answer = self._answer(json.loads(stream.readline(4096)))
                except ScannerError as error:
                    answer = {"refused": str(error)}
                client.sendall(json.dumps(answer).encode() + b"\n")
        except Exception as error:  # a client that left, or spoke nonsense
            LOG.debug("Dropped a control connection: %s", describe(error))
