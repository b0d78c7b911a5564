"""The Unix socket on which a running agent answers questions.

A connection carries one JSON line each way. Nothing here changes the agent.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable
from scanner.netlink.paths import is_same_file
from scanner.wakeup import unpatched

LOG = logging.getLogger(__name__)

Message = dict[str, Any]

NEUTRON_SOCKETS = "l2-scanner-*.sock"  # under Neutron's state_path
_CHECK_SECONDS = 1.0  # between the server's looks at its files


class NoAgentError(ScannerError):
    """Nobody answers on the socket."""


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    # Through the directory's descriptor, as a socket's path may hold only 107 bytes.
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def ask(path: Path, question: Message, timeout: float, where: str) -> Message:
    """Return the answer of the agent that listens on `path`. Errors call its place `where`."""
    try:
        with socket.socket(socket.AF_UNIX) as sock, _address(path) as address:
            sock.settimeout(timeout)
            sock.connect(address)
            sock.sendall(json.dumps(question).encode() + b"\n")
            with sock.makefile("rb") as stream:
                answer: Message = json.loads(stream.readline())
    except (FileNotFoundError, ConnectionError, ValueError):
        raise NoAgentError(f"no agent is running on {where}") from None
    except socket.timeout:
        raise ScannerError(f"the agent on {where} gave no answer in {timeout:.3g} s") from None
    except PermissionError:
        advice = "run this as root, or as the agent's user"
        raise ScannerError(
            f"cannot reach the agent on {where}: Permission denied; {advice}"
        ) from None
    except OSError as error:
        raise ScannerError(f"cannot reach the agent on {where}: {describe(error)}") from None
    if "refused" in answer:
        raise ScannerError(printable(answer["refused"]))
    return answer


def is_listening(path: Path) -> bool:
    try:
        with unpatched("socket").socket(socket.AF_UNIX) as sock, _address(path) as address:
            sock.setblocking(False)
            sock.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    except OSError:  # it is hung, or another user's
        pass
    return True


class ControlServer:
    """Answers each connection on a thread of its own, and makes its socket again if that goes.

    Only one agent may do so, and `claim` raises for any other. The threads are real ones, so that
    under eventlet a busy agent answers too. They log through `log` alone.
    """

    def __init__(
        self,
        path: Path,
        answer: Callable[[Message], Message],
        claim: Callable[[], None],
        mode: int = 0o660,
        most_clients: float = math.inf,
        log: Callable[[int, str], None] = LOG.log,
        check_every: float = _CHECK_SECONDS,
    ) -> None:
        self._path = path
        self._answer = answer
        self._claim = claim
        self._mode = mode
        self._most_clients = most_clients
        self._log = log
        self._check_every = check_every
        self._threading, self._socket = unpatched("threading"), unpatched("socket")
        self._closing = self._threading.Event()
        self._lock = self._threading.Lock()
        self._clients: set[socket.socket] = set()
        self._listener: tuple[socket.socket, os.stat_result] | None = None
        self._trouble: str | None = None
        self._keep_listening()
        self._threading.Thread(target=self._run, name="l2-scanner-control", daemon=True).start()

    def close(self, keep_file: bool = False) -> None:
        self._closing.set()
        with self._lock:
            if self._listener is not None:
                sock, made = self._listener
                with contextlib.suppress(OSError), sock:
                    sock.shutdown(socket.SHUT_RDWR)  # ends accept()
                    if not keep_file and is_same_file(self._path, made):
                        os.unlink(self._path)

    def has_its_file(self) -> bool:
        return self._listener is not None and is_same_file(self._path, self._listener[1])

    def _keep_listening(self) -> None:
        trouble, old = None, self._listener
        with self._lock:
            if self._closing.is_set():
                return
            try:
                self._claim()
                if not self.has_its_file():
                    self._listener = self._listen()
            except (OSError, ScannerError, MemoryError) as error:
                trouble = describe(error)
        if trouble and trouble != self._trouble:
            self._log(logging.ERROR, f"status and wait cannot reach this agent: {trouble}")
        self._trouble = trouble
        if old is not None and old is not self._listener:
            old[0].close()
            again = f"{printable(self._path)} was deleted or replaced, and is made again"
            self._log(logging.WARNING, again)

    def _listen(self) -> tuple[socket.socket, os.stat_result]:
        with contextlib.ExitStack() as undo, _address(self._path) as address:
            sock = undo.enter_context(self._socket.socket(socket.AF_UNIX))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            sock.bind(address)
            os.chmod(address, self._mode)
            sock.listen(128)
            sock.settimeout(self._check_every)
            made = os.stat(address)
            undo.pop_all()
        return sock, made

    def _run(self) -> None:
        while not self._closing.is_set():
            if self._listener is None:
                self._closing.wait(self._check_every)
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
        if len(self._clients) >= self._most_clients:  # each takes one of the agent's descriptors
            with contextlib.suppress(KeyError, OSError):
                self._clients.pop().shutdown(socket.SHUT_RDWR)
        self._clients.add(client)
        try:
            self._threading.Thread(target=self._serve, args=(client,), daemon=True).start()
        except (RuntimeError, MemoryError):  # no thread now; the next client may get one
            self._clients.discard(client)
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
            self._log(logging.DEBUG, f"Dropped a control connection: {describe(error)}")
        finally:
            self._clients.discard(client)
