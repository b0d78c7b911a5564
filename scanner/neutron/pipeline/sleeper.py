"""Lets the loop sleep until a link changes, an RPC or an answer comes, or it is told to stop."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from scanner.neutron.pipeline.watch import DeviceWatch
from scanner.wakeup import Deadline, WakeupFd, wait_readable

# libvirt makes a tap in several steps, which should all be seen by one scan.
_QUIET, _LONGEST_SETTLE = 0.01, 0.03


class Sleeper:
    def __init__(self, links: DeviceWatch) -> None:
        self._links = links
        self._wakeup: WakeupFd | None = None

    def __enter__(self) -> None:
        self._wakeup = WakeupFd()

    def __exit__(self, *_: object) -> None:
        wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None:
            wakeup.close()

    def wake(self) -> None:
        """End this sleep, or else the next. Any thread."""
        if wakeup := self._wakeup:
            wakeup.set()

    def sleep(self, seconds: float, also_on: list[int]) -> None:
        """`also_on` holds descriptors that end the sleep when they are readable."""
        assert self._wakeup is not None
        deadline, scanner, wakeup = Deadline(seconds), self._links.scanner, self._wakeup.fileno()
        enders = {wakeup, *also_on}
        fds = [*enders] if scanner is None else [*enders, scanner.fileno()]
        while not self._links.read() and (left := deadline.left()):
            ready = wait_readable(fds, left)
            if scanner is not None and wakeup not in ready:
                scanner.settle(_QUIET, _LONGEST_SETTLE)
            if enders.intersection(ready):
                break
        self._wakeup.clear()

    def back_off(self, seconds: float, is_over: Callable[[], bool]) -> None:
        """Sleep without touching the scanner, until a `wake` that makes `is_over` true."""
        assert self._wakeup is not None
        deadline = Deadline(seconds)
        while not is_over() and (left := deadline.left()):
            wait_readable([self._wakeup.fileno()], left)
            self._wakeup.clear()


def around_each_rpc(
    endpoint: object, hearing: Callable[[str, Mapping[str, Any]], AbstractContextManager[None]]
) -> None:
    """Have `endpoint` serve each RPC inside `hearing`, which gets its name and its arguments."""

    def wrap(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with hearing(name, kwargs):
                return method(*args, **kwargs)

        return call

    for name, function in inspect.getmembers(type(endpoint), inspect.isfunction):
        first = list(inspect.signature(function).parameters)[1:2]
        if first in (["context"], ["ctxt"], ["ctx"]) and not name.startswith("_"):
            setattr(endpoint, name, wrap(name, getattr(endpoint, name)))
