"""Runs jobs on the loop's thread, and the calls that may hang on other threads.

A job is a generator that yields each `Call` and gets its answer back. So it reads from top
to bottom, and while it waits for the server, the loop goes on with other jobs.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from scanner.core.retry import Clock
from scanner.core.text import describe
from scanner.neutron.common.activity import Activity

OVERDUE = 5.0  # seconds; a healthy server answers any of our calls within one or two


class Call(NamedTuple):
    what: str  # for the heartbeat, should it get no answer
    function: Callable[[], Any]
    # Code of this host, which may call the server itself. It was written for one thread, so
    # the loop stands still for it, and goes on beside it only once it is overdue.
    is_local: bool = False


Job = Generator[Call, Any, None]


class ServerError(Exception):
    """A call failed. Only this tells a `KeyError` of the server's from one of the host's."""


class _Running(NamedTuple):
    job: Job
    name: str
    is_for_firewall: bool


@dataclasses.dataclass(eq=False)
class _Flight:
    owner: _Running
    call: Call
    began: float
    shows_health: bool  # not if it began before the last trouble
    is_overdue: bool = False
    is_lost: bool = False
    result: Any = None
    error: Exception | None = None


class Jobs:
    """A thousand hosts may restart together, so the limit of calls in flight starts at one.

    Each quick answer raises it by one, up to `most`. A failed or overdue call puts it back to
    one. An overdue call may be lost for good, so up to `most` of those are not counted.

    The firewall's calls are counted apart, so that neither they nor the ports' wait for the other.
    """

    def __init__(self, activity: Activity, wake: Callable[[], None], clock: Clock) -> None:
        self.most = 0  # with 0, each call is made on the loop's thread
        self.answered_at: float | None = None  # by the server, last
        self._limit = 1
        self._activity = activity
        self._wake = wake
        self._clock = clock
        self._flights: list[_Flight] = []
        self._answered: collections.deque[_Flight] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._flights)

    def has_room(self) -> bool:
        """Tell whether a job that makes calls may start."""
        flights = [f for f in self._flights if not (f.is_lost or f.owner.is_for_firewall)]
        overdue = sum(flight.is_overdue for flight in flights)
        return len(flights) - min(overdue, self.most) < self._limit

    def has_room_for_firewall(self) -> bool:
        """It makes one call at a time, so any others are slow ones that it has gone on without."""
        return sum(f.owner.is_for_firewall and not f.is_lost for f in self._flights) <= self.most

    def write_off_overdue(self) -> None:
        """After a reconnect, take it that RabbitMQ lost them, and not that the server is slow."""
        for flight in self._flights:
            flight.is_lost = flight.is_overdue

    def start(self, name: str, job: Job, is_for_firewall: bool = False) -> None:
        self._go_on(_Running(job, name, is_for_firewall), None, None)

    def take_answers(self) -> None:
        """Let each job whose call has ended go on."""
        while self._answered:
            flight = self._answered.popleft()
            self._flights.remove(flight)
            if not (flight.error or flight.call.is_local):
                self.answered_at = self._clock()
            if isinstance(flight.error, ServerError):
                self._fall()
            elif flight.shows_health:
                self._limit = min(self._limit + 1, self.most)
            self._go_on(flight.owner, flight.result, flight.error)
        for flight in self._flights:
            if not flight.is_overdue and self._clock() >= flight.began + OVERDUE:
                flight.is_overdue = True
                self._fall()

    def due_times(self) -> list[float]:
        return [flight.began + OVERDUE for flight in self._flights if not flight.is_overdue]

    def unanswered(self) -> list[tuple[str, float]]:
        """Return what each call is for, and when it began. Any thread."""
        return [(flight.call.what, flight.began) for flight in self._flights.copy()]

    def _go_on(self, owner: _Running, result: Any, error: Exception | None) -> None:
        while True:
            try:
                with self._activity.doing(owner.name):
                    call = owner.job.throw(error) if error else owner.job.send(result)
            except StopIteration:
                return
            flight = _Flight(owner, call, self._clock(), shows_health=not call.is_local)
            if self.most:
                try:
                    start_thread(partial(self._fly, flight), OVERDUE if call.is_local else 0)
                except RuntimeError:  # the process may have no more threads
                    pass
                else:
                    self._flights.append(flight)
                    return
            with self._activity.doing(call.what):
                _make(flight, Exception)
            result, error = flight.result, flight.error

    def _fly(self, flight: _Flight) -> None:
        _make(flight, BaseException)  # eventlet's Timeout is no Exception
        self._answered.append(flight)
        self._wake()

    def _fall(self) -> None:
        self._limit = 1
        for flight in self._flights:
            flight.shows_health = False


def _make(flight: _Flight, caught: type[BaseException]) -> None:
    try:
        flight.result = flight.call.function()
    except caught as error:
        if flight.call.is_local and isinstance(error, Exception):
            flight.error = error
        else:
            flight.error = ServerError(describe(error))
            flight.error.__cause__ = error


def start_thread(function: Callable[[], None], wait: float) -> threading.Thread:
    thread = threading.Thread(target=function, name="l2-scanner-rpc", daemon=True)
    thread.start()
    if wait:
        thread.join(wait)
    return thread
