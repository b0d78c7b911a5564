"""Serves `status` on a socket under Neutron's `state_path`."""

from __future__ import annotations

import collections
import contextlib
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scanner import control
from scanner.control import NEUTRON_SOCKETS, ControlServer, Message
from scanner.core.errors import ScannerError
from scanner.core.retry import Clock
from scanner.core.text import printable
from scanner.neutron.pipeline.steps import this_host
from scanner.neutron.status.report import Reporter
from scanner.wakeup import unpatched

LOG = logging.getLogger(__name__)

_LONGEST_WAIT = 0.5  # seconds, for the loop to look at the host. Then the last look must do.
_REST_FACTOR = 3  # however often it is asked, a quarter of the loop's time goes to that at most
_MOST_CLIENTS = 16
_CHECK_EVERY = 10.0  # seconds, that the socket is there


class Service:
    def __init__(
        self, reporter: Reporter, look: Callable[[], None], wake: Callable[[], None], clock: Clock
    ) -> None:
        self._reporter = reporter
        self._look = look
        self._wake = wake
        self._clock = clock
        self._server: ControlServer | None = None
        self._askers: collections.deque[Any] = collections.deque(maxlen=_MOST_CLIENTS)
        self._lines: collections.deque[tuple[int, str]] = collections.deque(maxlen=10)
        self._rest_until = 0.0
        self._event = unpatched("threading").Event

    def open(self, agent: str) -> None:
        """If the socket cannot be made, the log says so, and it is tried again."""
        from oslo_config import cfg

        self.close()
        folder = Path(cfg.CONF.state_path)
        # Two agents of one kind differ in `host`, which can be longer than a socket's name.
        path = folder / NEUTRON_SOCKETS.replace(
            "*", f"{agent}-{zlib.crc32(this_host().encode()):x}"
        )
        with contextlib.suppress(OSError):
            for other in folder.glob(NEUTRON_SOCKETS):
                if not control.is_listening(other):  # or it would count as a stopped agent
                    other.unlink()

        def claim() -> None:
            if not (self._server and self._server.has_its_file()) and control.is_listening(path):
                raise ScannerError(f"another agent with this host's name has {printable(path)}")

        def log(level: int, text: str) -> None:
            self._lines.append((level, text))  # eventlet's locks do not work on a real thread

        self._server = ControlServer(
            path, self.answer, claim, 0o600, _MOST_CLIENTS, log, _CHECK_EVERY
        )

    def close(self) -> None:
        """The file stays, to show that an agent has stopped."""
        if server := self._server:
            server.close(keep_file=True)

    def due_times(self) -> list[float]:
        return [self._rest_until] if self._askers else []

    def check(self) -> None:
        """On the loop's thread."""
        while self._lines:
            LOG.log(*self._lines.popleft())
        if self._askers and (began := self._clock()) >= self._rest_until:
            askers = [self._askers.popleft() for _ in range(len(self._askers))]
            self._look()
            self._reporter.looked_at = now = self._clock()
            self._rest_until = now + _REST_FACTOR * (now - began)
            for asker in askers:
                asker.set()

    def answer(self, question: Message) -> Message:
        asked = question.get("ports", [])
        if question.get("ask") != "status" or not all(isinstance(word, str) for word in asked):
            raise ScannerError("Neutron's agent answers only status")
        self._askers.append(has_looked := self._event())
        self._wake()
        has_looked.wait(_LONGEST_WAIT)
        return self._reporter.report(asked)
