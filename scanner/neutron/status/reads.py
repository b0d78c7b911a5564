"""Runs the reads for a port's view, of one kind, so that they leave room for the ports' own work.

They share the server's workers, or privsep's threads, with every plug.
"""

from __future__ import annotations

import collections
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.neutron.common.jobs import start_thread
from scanner.neutron.status.inquiry import PATIENCE

LOG = logging.getLogger(__name__)

_REST_FACTOR = 3  # times what the last read took
_LONGEST_REST = PATIENCE / 2  # which leaves someone who asks alone the time for a read
_MOST_WAITING = 16


class _Read(NamedTuple):
    run: Callable[[], None]
    has_ended: Any  # an event
    asked_at: float


class Reads:
    """One at a time, on a thread of its own, with a rest between."""

    def __init__(self, most: int, wake: Callable[[], None], clock: Clock) -> None:
        """A read that nobody waits for any more lets the next one start, until `most` run."""
        self._most = most
        self._wake = wake
        self._clock = clock
        self._waiting: collections.deque[_Read] = collections.deque(maxlen=_MOST_WAITING)
        self._running: dict[_Read, float] = {}  # with when each began
        self._rest_until = 0.0

    def ask(self, run: Callable[[], None], has_ended: Any) -> None:
        """Any thread."""
        self._waiting.append(_Read(run, has_ended, self._clock()))

    def due_times(self) -> list[float]:
        return [at] if self._waiting and (at := self._free_at()) < math.inf else []

    def check(self) -> None:
        while self._waiting and self._free_at() <= (now := self._clock()):
            read = self._waiting.popleft()
            if now < read.asked_at + PATIENCE:
                self._start(read)

    def _free_at(self) -> float:
        began = self._running.copy().values()
        if len(began) >= self._most:
            return math.inf
        return max([self._rest_until, *(at + PATIENCE for at in began)])

    def _start(self, read: _Read) -> None:
        def run() -> None:
            try:
                read.run()
            except Exception as error:
                LOG.warning("Cannot read a port for status: %s", describe(error))
            finally:
                self._end(read)

        self._running[read] = self._clock()
        try:
            start_thread(run, 0)
        except RuntimeError:  # the process may have no more threads
            self._end(read)

    def _end(self, read: _Read) -> None:
        now = self._clock()
        self._rest_until = now + min(_REST_FACTOR * (now - self._running[read]), _LONGEST_REST)
        del self._running[read]
        read.has_ended.set()
        if self._waiting:
            self._wake()
