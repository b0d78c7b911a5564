"""Serves `status` on a socket under Neutron's `state_path`."""

from __future__ import annotations

import collections
import contextlib
import copy
import logging
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from scanner import control
from scanner.control import NEUTRON_SOCKETS, ControlServer, Message
from scanner.core.errors import ScannerError
from scanner.core.retry import Clock
from scanner.core.text import printable
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.host.looks import LONGEST_TURN
from scanner.neutron.pipeline.steps import this_host
from scanner.neutron.status import inquiry
from scanner.neutron.status.checks.checker import Checker
from scanner.neutron.status.reads import Reads
from scanner.neutron.status.report import Reporter
from scanner.wakeup import unpatched

LOG = logging.getLogger(__name__)

# Seconds, for the loop to look at the host. Then the last look must do.
_LONGEST_WAIT, _WAIT_IN_A_BURST = inquiry.PATIENCE, 0.2
_MOST_CALLS = 8  # a call that the server has lost stays for minutes
# Times what a look took. However often it is asked, the loop gives a quarter of its time at most,
# and little while ports wait: the gate after a restart keeps asking.
_REST_FACTOR, _REST_FACTOR_IN_A_BURST = 3, 30
_MOST_CLIENTS = 16
_CHECK_EVERY = 10.0  # seconds, that the socket is there


class Service:
    def __init__(
        self,
        loop: Loop,
        reporter: Reporter,
        checker: Checker,
        look: Callable[[], Iterator[None]],
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        self.reporter = reporter
        self._loop = loop
        self._checker = checker
        self._look = look
        self._wake = wake
        self._clock = clock
        self._server: ControlServer | None = None
        self._askers: collections.deque[Any] = collections.deque(maxlen=_MOST_CLIENTS)
        # Those that the loop has looked for, and that wait for the checks of the rules.
        self._answerable: collections.deque[Any] = collections.deque(maxlen=_MOST_CLIENTS)
        self._server_reads = Reads(_MOST_CALLS, wake, clock)
        self._drop_reads = Reads(1, wake, clock)  # privsep may have only two threads
        self._lines: collections.deque[tuple[int, str]] = collections.deque(maxlen=10)
        self._look_took = 0.0
        self._turns: Iterator[bool] | None = None  # what is left of the look that has begun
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
        reads = [*self._server_reads.due_times(), *self._drop_reads.due_times()]
        if self._turns:
            return [self._clock(), *reads]
        return [self._rest_until(), *reads] if self._askers else reads

    def check(self, has_time: bool = True) -> None:
        """On the loop's thread. Without `has_time`, what nobody waits for is left for later."""
        while self._lines:
            LOG.log(*self._lines.popleft())
        self._server_reads.check()
        self._drop_reads.check()
        if self._askers and not self._turns and self._clock() >= self._rest_until():
            self._turns = self._look_for([self._askers.popleft() for _ in range(len(self._askers))])
        if self._turns and not next(self._turns, False):
            self._turns = None
        if has_time:
            self._checker.check()
        while self._answerable and not self._checker.is_reading_rules:
            self._answerable.popleft().set()

    def answer(self, question: Message) -> Message:
        asked, began = question.get("ports", []), time.monotonic()
        if question.get("ask") != "status" or not all(isinstance(word, str) for word in asked):
            raise ScannerError("Neutron's agent answers only status")
        if question.get("pulse"):
            return self.reporter.pulse()
        found, reads = self.reporter.inquiry(asked) if asked else None, []
        if found:
            reads = [self._event(), self._event()]
            self._server_reads.ask(partial(found.read_server, self._loop), reads[0])
            self._drop_reads.ask(found.read_drops, reads[1])
        fresh_from, is_in_a_burst = self._clock() - _LONGEST_WAIT, self.reporter.is_in_a_burst()
        self._askers.append(has_looked := self._event())
        self._wake()
        if not is_in_a_burst:
            has_looked.wait(_LONGEST_WAIT)
        elif self._clock() >= self._rest_until():
            has_looked.wait(_WAIT_IN_A_BURST)
        for has_ended in reads:
            has_ended.wait(began + inquiry.PATIENCE - time.monotonic())
        is_behind = not is_in_a_burst and self.reporter.looked_at < fresh_from
        return {**self.reporter.report(asked, found and copy.copy(found)), "is_behind": is_behind}

    def _rest_until(self) -> float:
        factor = _REST_FACTOR_IN_A_BURST if self.reporter.is_in_a_burst() else _REST_FACTOR
        return self.reporter.looked_at + factor * self._look_took

    def _look_for(self, askers: list[Any]) -> Iterator[bool]:
        """Look at the host and run the checks. Yield whenever it is the ports' turn."""
        began, spent = self._clock(), 0.0
        for _ in self._look():
            if (seconds := self._clock() - began) >= LONGEST_TURN:
                yield True
                began, spent = self._clock(), spent + seconds
        self._checker.check_now(self.reporter.is_in_a_burst())
        self._answerable += askers
        self.reporter.looked_at = now = self._clock()
        self._look_took = spent + now - began
