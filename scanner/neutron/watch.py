"""When the loop should wake, and what link changes mean to it."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any

from scanner.devices import DeviceScanner
from scanner.wakeup import Bell, Deadline, wait_readable

_QUIET, _LONGEST_SETTLE = 0.01, 0.03
_FIRST_REST = 0.05


class Watch:
    """The one consumer of the manager's scanner, if it has one."""

    def __init__(self, on_set_up: Callable[[set[str]], None]) -> None:
        """`on_set_up` gets the devices that came or changed, and are up."""
        self.scanner: DeviceScanner | None = None
        self.stopping = False
        self._on_set_up = on_set_up
        self._bell: Bell | None = None
        self._seen_up: set[str] = set()
        self._unsure: set[str] = set()
        self._rest = 0.0
        self._worked_at = float("-inf")

    def open(self) -> None:
        self._bell = Bell()

    def close(self) -> None:
        bell, self._bell = self._bell, None
        if bell is not None:
            bell.close()

    def wake(self) -> None:
        if bell := self._bell:
            bell.ring()

    def wake_after_calls(self, endpoint: object) -> None:
        """Wake after each RPC method, since the sets they fill are replaced on each read."""

        def waking(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return method(*args, **kwargs)
                finally:
                    self.wake()

            return call

        for name, function in inspect.getmembers(type(endpoint), inspect.isfunction):
            first = list(inspect.signature(function).parameters)[1:2]
            if first in (["context"], ["ctxt"], ["ctx"]) and not name.startswith("_"):
                setattr(endpoint, name, waking(getattr(endpoint, name)))

    def take_unsure(self) -> set[str]:
        """Return the devices that were marked or that outlived lost events."""
        self._absorb()
        unsure, self._unsure = self._unsure, set()
        return unsure

    def set_down_on_purpose(self, device: str) -> None:
        self._seen_up.discard(device)

    def just_went_down(self, devices: Iterable[str]) -> set[str]:
        """Return those that may be half way through their deletion, once for each."""
        if self.scanner is None:
            return set()
        links = self.scanner._links_now(self._seen_up.intersection(devices))
        down = {device for device, link in links.items() if not link.up}
        self._seen_up -= down
        return down

    def note_rpc_work(self, longest_rest: float) -> None:
        """Rest longer after each pass in a stream of updates, as polling would batch them."""
        now = time.monotonic()
        in_a_row = now - self._worked_at < self._rest + longest_rest / 2
        self._rest = min(2 * self._rest if in_a_row else _FIRST_REST, longest_rest)
        self._worked_at = now

    def sleep(self, seconds: float) -> None:
        """Return at the timeout, on a stop, after an RPC, or when a device came or went."""
        assert self._bell is not None
        deadline, called = Deadline(seconds), False
        links = [] if self.scanner is None else [self.scanner.fileno()]
        while not self.stopping:
            left = deadline.left() or 0.0
            if called:
                left = min(left, self._worked_at + self._rest - time.monotonic())
            if left <= 0:
                return
            if self._bell.fileno() in wait_readable([self._bell.fileno(), *links], left):
                self._bell.clear()
                called = True
            if self.scanner is not None and self.scanner.wait(0):
                self.scanner._settle(_QUIET, _LONGEST_SETTLE)
                if self._absorb():
                    return

    def back_off(self, seconds: float) -> None:
        """Sleep through all news but a stop."""
        deadline = Deadline(seconds)
        while not self.stopping and (left := deadline.left()):
            self.sleep(left)

    def _absorb(self) -> bool:
        """Take the scanner's news, and tell whether any of it calls for a pass."""
        if self.scanner is None:
            return False
        news = self.scanner.scan_changes()
        self._seen_up -= news.removed | news.replugged
        up = {device for device, link in news.links.items() if link.up}
        self._seen_up |= up
        self._unsure |= news.updated - news.replugged
        self._on_set_up(up)
        return bool(news.added or news.updated or news.removed)
