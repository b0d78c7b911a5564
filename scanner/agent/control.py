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
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scanner.agent.journal.lock import is_held
from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable
from scanner.netlink.paths import is_same_file
from scanner.wakeup import Deadline

LOG = logging.getLogger(__name__)

Message = dict[str, Any]

_CHECK_SECONDS = 1.0  # between the server's looks at its files
_ASK_AGAIN_SECONDS = 0.05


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
    deadline = Deadline(timeout)
    while True:
        try:
            return _ask_once(state_file, question, timeout)
        except NoAgentError:
            if not is_held(state_file.resolve()):
                raise
        # It is starting or stopping, or has yet to miss its socket.
        if not deadline.left():
            where = f"state file {printable(state_file)}"
            raise ScannerError(f"an agent holds {where}, but does not answer on its socket")
        time.sleep(_ASK_AGAIN_SECONDS)


def _ask_once(state_file: Path, question: Message, timeout: float) -> Message:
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
    """Answers each connection on a thread of its own, and makes its socket again if that goes.

    Only the holder of the state's lock may do so, and `renew_lock` raises for any other.
    """

    def __init__(
        self, state_file: Path, answer: Callable[[Message], Message], renew_lock: Callable[[], None]
    ) -> None:
        self._state_file = state_file
        self._answer = answer
        self._renew_lock = renew_lock
        self._path = f"{state_file}.sock"
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._listener: tuple[socket.socket, os.stat_result] | None = None
        self._trouble: str | None = None
        self._keep_listening()
        threading.Thread(target=self._run, name="l2-scanner-control", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        with self._lock:
            if self._listener is not None:
                sock, made = self._listener
                with contextlib.suppress(OSError), sock:
                    sock.shutdown(socket.SHUT_RDWR)  # ends accept()
                    if is_same_file(self._path, made):
                        os.unlink(self._path)

    def _keep_listening(self) -> None:
        trouble, old = None, self._listener
        with self._lock:
            if self._closing.is_set():
                return
            try:
                self._renew_lock()
                if old is None or not is_same_file(self._path, old[1]):
                    self._listener = self._listen()
            except (OSError, ScannerError, MemoryError) as error:
                trouble = describe(error)
        if trouble and trouble != self._trouble:
            LOG.error("status and wait cannot reach this agent: %s", trouble)
        self._trouble = trouble
        if old is not None and old is not self._listener:
            old[0].close()
            LOG.warning("%s was deleted or replaced, and is made again", printable(self._path))

    def _listen(self) -> tuple[socket.socket, os.stat_result]:
        with contextlib.ExitStack() as undo, _address(self._state_file) as address:
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            sock.bind(address)
            os.chmod(address, 0o660)
            sock.listen(128)
            sock.settimeout(_CHECK_SECONDS)
            made = os.stat(address)
            undo.pop_all()
        return sock, made

    def _run(self) -> None:
        while not self._closing.is_set():
            if self._listener is None:
                self._closing.wait(_CHECK_SECONDS)
            else:
                self._accept(self._listener[0])
            self._keep_listening()

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except socket.timeout:
            return
        except (OSError, EOFError, MemoryError):  # closed, or out of descriptors
            self._closing.wait(0.1)
            return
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
