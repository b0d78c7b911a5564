"""Keeps a few RPCs in flight, and fewer when the server is in trouble."""

from __future__ import annotations

import dataclasses
import math
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from scanner.core.retry import Clock
from scanner.neutron.activity import Activity

SLOW = 2.0  # seconds for each device of a call; a healthy server needs a tenth of that


@dataclasses.dataclass(eq=False)
class Rpc:
    """One call to the server. Only `call` runs on another thread."""

    what: str  # for the heartbeat, should it hold the loop
    call: Callable[[], Any]
    then: Callable[[Rpc], None] = lambda rpc: None  # gets it back with its answer
    is_wanted: Callable[[], bool] = lambda: True  # asked when its turn comes
    lane: Any = None  # the calls of one lane go one at a time, in order
    devices: int = 1
    began: float = 0.0
    result: Any = None
    error: BaseException | None = None

    def outcome(self) -> Any:
        """Return or raise what `call` did."""
        if self.error:
            raise self.error
        return self.result


class Rpcs:
    """The loop's thread starts the calls and takes their answers. `with` waits for all.

    A thousand hosts may restart together, so the limit starts at one. Each quick
    answer raises it by one, up to `most`. A slow or failed call puts it back to one.
    Any method may run the `then` of an earlier call.
    """

    def __init__(self, activity: Activity, clock: Clock) -> None:
        self.most = 1
        self._limit = 1
        self._activity = activity
        self._clock = clock
        self._waiting: list[Rpc] = []
        self._in_flight: list[Rpc] = []
        self._older_than_the_fall: set[Rpc] = set()  # their answers show no recovery
        self._answers: queue.Queue[Rpc] = queue.Queue()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.wait()
            elif issubclass(error_type, Exception):  # and not the end of the agent
                self._give_up()
        except Exception:
            self._give_up()
            raise
        finally:
            self._waiting, self._in_flight = [], []

    def send(self, rpc: Rpc) -> None:
        """Start `rpc` if there is room, or else queue it. This waits for no answer."""
        self._waiting.append(rpc)
        self._take_answers_until(lambda: not self._in_flight or self._answers.empty())

    def wait(self, may_overlap: int = 0) -> None:
        """Wait for all answers.

        While the server is well, that many calls with no lane may be left to overlap
        with what the caller does next.
        """

        def few_are_left() -> bool:
            left = self._waiting + self._in_flight
            most_left = may_overlap if self._limit > 1 else 0
            return len(left) <= most_left and all(rpc.lane is None for rpc in left)

        self._take_answers_until(few_are_left)

    def call_in_parts(self, what: str, call: Callable[[Any], Any], devices: list[Any]) -> Any:
        """Return the list that `call(devices)` would. It goes before the calls that wait."""
        if self.most == 1:
            return call(devices)
        size = math.ceil(len(devices) / max(1, self._limit // 2))  # the other half is for reports
        parts = [devices[start : start + size] for start in range(0, len(devices), size)]
        answered: list[Rpc] = []
        rpcs = [Rpc(what, partial(call, p), answered.append, devices=len(p)) for p in parts]
        self._waiting[:0] = rpcs
        self._take_answers_until(lambda: len(answered) == len(rpcs))
        return [item for rpc in rpcs for item in rpc.outcome()]

    def _give_up(self) -> None:
        """Let the calls in flight end, or a port's next call could overtake its last."""
        while self._in_flight:
            self._take_answer()

    def _take_answers_until(self, condition: Callable[[], bool]) -> None:
        self._start_some()
        while not condition():
            if rpc := self._take_answer():
                rpc.then(rpc)
            self._start_some()

    def _start_some(self) -> None:
        if any(map(self._is_slow, self._in_flight)):
            self._fall()
        for rpc in list(self._waiting):
            if len(self._in_flight) >= self._limit:
                return
            if rpc.lane is None or all(rpc.lane != other.lane for other in self._in_flight):
                self._waiting.remove(rpc)
                self._start(rpc)

    def _start(self, rpc: Rpc) -> None:
        rpc.began = self._clock()
        try:
            if not rpc.is_wanted():
                return
            start_thread(partial(self._make, rpc))
        except Exception as error:  # it is this call's, and not that of whoever is waiting
            rpc.error = error
            self._answers.put(rpc)
        self._in_flight.append(rpc)

    def _make(self, rpc: Rpc) -> None:
        try:
            rpc.result = rpc.call()
        except BaseException as error:  # eventlet's Timeout is no Exception
            rpc.error = error
        self._answers.put(rpc)

    def _take_answer(self) -> Rpc | None:
        with self._activity.doing(self._in_flight[0].what):
            rpc = self._answers.get()
        if rpc not in self._in_flight:  # from before the loop was stopped and started again
            return None
        self._in_flight.remove(rpc)
        if rpc.error or self._is_slow(rpc):
            self._fall()
        elif rpc not in self._older_than_the_fall:
            self._limit = min(self._limit + 1, self.most)
        return rpc

    def _fall(self) -> None:
        self._limit, self._older_than_the_fall = 1, set(self._in_flight)

    def _is_slow(self, rpc: Rpc) -> bool:
        return self._clock() - rpc.began > SLOW * rpc.devices


def start_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="l2-scanner-rpc", daemon=True).start()
