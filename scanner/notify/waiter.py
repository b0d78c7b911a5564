"""Waiting for events without racing them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from scanner.core.errors import ConfigError, ScannerError
from scanner.core.ports import normalize_id
from scanner.core.retry import check_seconds
from scanner.core.text import listing, printable
from scanner.notify.event import FAILED, PLUGGED, UNPLUGGED, Event
from scanner.wakeup import Deadline


class WaitTimeoutError(ScannerError, TimeoutError):
    """The deadline passed. `missing` maps each port to the event that did not come."""

    def __init__(self, missing: dict[str, str], timeout: float | None) -> None:
        waits = "; ".join(
            f"no {event} event for "
            + listing((port for port in missing if missing[port] == event), len(missing))
            for event in sorted(set(missing.values()))
        )
        super().__init__(f"timed out after {timeout:g} s: {waits}")
        self.missing = missing


class PortFailedError(ScannerError):
    """A port ran out of attempts. `event` is its `failed` event."""

    def __init__(self, event: Event) -> None:
        super().__init__(f"{printable(event.device)} failed: {printable(event.reason)}")
        self.event = event


class _Wait:
    def __init__(self) -> None:
        self.missing: dict[str, list[str]] = {}
        self.events: list[Event] = []
        self.error: ScannerError | None = None
        self.over = threading.Event()

    def take(self, port: str, event: Event) -> None:
        steps = self.missing.get(port)
        if not steps or self.over.is_set():
            return
        if event.event == steps[0]:
            if not self.events or self.events[-1] is not event:  # by id and by device
                self.events.append(event)
            del steps[0]
            if not steps:
                del self.missing[port]
        elif event.event == FAILED:
            self.error = PortFailedError(event)
        if self.error or not self.missing:
            self.over.set()


class Waiter:
    """Hands the events given to `notify` to those who registered before them.

    :param plugged: the ports that are plugged to begin with.
    :param catch_up: called with the timeout before each registration; it
        returns once all that happened earlier has been given to `notify`.
    """

    def __init__(
        self,
        plugged: Iterable[str] = (),
        catch_up: Callable[[float | None], object] | None = None,
    ) -> None:
        self._plugged = set(map(_name_of, plugged))
        self._catch_up = catch_up
        self._lock = threading.Lock()
        self._waits: dict[str, list[_Wait]] = {}
        self._ended: str | None = None

    @property
    def plugged(self) -> set[str]:
        """The ids and devices of the ports whose last event was plugged."""
        with self._lock:
            return set(self._plugged)

    @property
    def waiting(self) -> set[str]:
        """The ports that somebody is registered for."""
        with self._lock:
            return set(self._waits)

    def notify(self, event: Event) -> None:
        """Take one event, from any thread. It never blocks for long."""
        with self._lock:
            for port in {_name_of(name) for name in (event.device, event.port_id) if name}:
                if event.event == PLUGGED:
                    self._plugged.add(port)
                elif event.event == UNPLUGGED:
                    self._plugged.discard(port)
                for wait in self._waits.get(port, ()):
                    wait.take(port, event)

    def close(self, why: str = "the waiter is closed") -> None:
        """End every wait, now and later, with a `ScannerError` that says `why`."""
        with self._lock:
            self._ended = why
            for waits in self._waits.values():
                for wait in waits:
                    if not wait.over.is_set():
                        wait.error = ScannerError(why)
                        wait.over.set()

    @contextlib.contextmanager
    def expect(
        self,
        ports: Iterable[str],
        events: str | Sequence[str] = PLUGGED,
        timeout: float | None = 300.0,
    ) -> Iterator[list[Event]]:
        """Register, run the `with` block, then wait for `events` of every port.

        A port is named by its id or its device. Several events must come in
        order, and a leading "unplugged" is waived for a port that is not
        plugged. All share one `timeout`, which starts when the block ends.
        The list that is yielded fills with the events that counted.
        """
        names = set(map(_name_of, [ports] if isinstance(ports, str) else ports))
        steps = [events] if isinstance(events, str) else list(events)
        if not steps or not {PLUGGED, UNPLUGGED, FAILED}.issuperset(steps):
            raise ConfigError(f"events are plugged, unplugged or failed, not {events!r}")
        if timeout is not None:
            check_seconds("timeout", timeout)
        if self._catch_up is not None:
            self._catch_up(timeout)
        wait = _Wait()
        try:
            self._register(wait, names, steps)
            yield wait.events
            if wait.missing:
                wait.over.wait(Deadline(timeout).left())
        finally:
            self._unregister(wait, names)
        if wait.error:
            raise wait.error
        if wait.missing:
            raise WaitTimeoutError({port: left[0] for port, left in wait.missing.items()}, timeout)

    def _register(self, wait: _Wait, ports: set[str], steps: list[str]) -> None:
        with self._lock:
            if self._ended:
                raise ScannerError(self._ended)
            for port in ports:
                left = list(steps)
                if left[0] == UNPLUGGED and port not in self._plugged:
                    del left[0]  # no such event will come
                if left:
                    wait.missing[port] = left
                    self._waits.setdefault(port, []).append(wait)

    def _unregister(self, wait: _Wait, ports: set[str]) -> None:
        with self._lock:
            for port in ports:
                if others := [other for other in self._waits.pop(port, ()) if other is not wait]:
                    self._waits[port] = others


def _name_of(port: str) -> str:
    if not isinstance(port, str):
        raise TypeError(f"a port is named by its id or its device, not by {port!r}")
    return normalize_id(port)
