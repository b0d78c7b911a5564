"""Lets the loop sleep until a link changes, an RPC comes, or it is told to stop."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from scanner.neutron.links import LinkWatch
from scanner.wakeup import Deadline, WakeupFd, wait_readable

# libvirt makes a tap in several steps, which should all be seen by one scan.
_QUIET, _LONGEST_SETTLE = 0.01, 0.03
_FIRST_REST = 0.05


class Sleeper:
    def __init__(self, links: LinkWatch) -> None:
        self._links = links
        self._wakeup: WakeupFd | None = None
        self._interrupted = False
        self._rest = 0.0
        self._rpc_work_at = float("-inf")

    def __enter__(self) -> None:
        self._wakeup = WakeupFd()

    def __exit__(self, *_: object) -> None:
        wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None:
            wakeup.close()

    def wake_for_rpc(self) -> None:
        if wakeup := self._wakeup:
            wakeup.set()

    def wake_now(self) -> None:
        self._interrupted = True
        self.wake_for_rpc()

    def note_rpc_work(self, longest_rest: float) -> None:
        """Rest longer after each pass in a stream of updates, so that they share a pass."""
        now = time.monotonic()
        in_a_row = now - self._rpc_work_at < self._rest + longest_rest / 2
        self._rest = min(2 * self._rest if in_a_row else _FIRST_REST, longest_rest)
        self._rpc_work_at = now

    def sleep(self, seconds: float) -> None:
        assert self._wakeup is not None
        deadline, had_rpc, scanner = Deadline(seconds), False, self._links.scanner
        fds = (
            [self._wakeup.fileno()]
            if scanner is None
            else [self._wakeup.fileno(), scanner.fileno()]
        )
        while not self._interrupted and not self._links.read():
            left = deadline.left() or 0.0
            if had_rpc:
                left = min(left, self._rpc_work_at + self._rest - time.monotonic())
            if left <= 0:
                break
            next_read = self._links.seconds_to_next_read()
            if fds[0] in wait_readable(fds, left if next_read is None else min(left, next_read)):
                self._wakeup.clear()
                had_rpc = True
            if scanner is not None:
                scanner.settle(_QUIET, _LONGEST_SETTLE)
        self._interrupted = False

    def back_off(self, seconds: float) -> None:
        """Sleep through everything but `wake_now`, without touching the scanner."""
        assert self._wakeup is not None
        deadline = Deadline(seconds)
        while not self._interrupted and (left := deadline.left()):
            wait_readable([self._wakeup.fileno()], left)
            self._wakeup.clear()
        self._interrupted = False


def after_each_rpc(endpoint: object, callback: Callable[[str, Mapping[str, Any]], None]) -> None:
    """Call `callback` with the name and arguments of each RPC that `endpoint` has served."""

    def wrap(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                callback(name, kwargs)

        return call

    for name, function in inspect.getmembers(type(endpoint), inspect.isfunction):
        first = list(inspect.signature(function).parameters)[1:2]
        if first in (["context"], ["ctxt"], ["ctx"]) and not name.startswith("_"):
            setattr(endpoint, name, wrap(name, getattr(endpoint, name)))
