"""Keeps a few RPCs in flight, and fewer when the server is in trouble."""

from __future__ import annotations

import dataclasses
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
    """

    def __init__(self, activity: Activity, clock: Clock) -> None:
        self.most = 1
        self._limit = 1
        self._activity = activity
        self._clock = clock
        self._waiting: list[Rpc] = []
        self._in_flight: list[Rpc] = []
        self._answers: queue.Queue[Rpc] = queue.Queue()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self.wait()
        finally:  # no call may outlive its batch, or a port's next call could overtake it
            self._waiting.clear()
            while self._in_flight:
                self._take_answer()

    def send(self, rpc: Rpc) -> None:
        """Start `rpc` if there is room, or else queue it."""
        self._waiting.append(rpc)
        self._wait_until(self._answers.empty)

    def wait(self, but: int = 0) -> None:
        """Return when all calls have their answers, but for that many that have no lane."""

        def few_are_left() -> bool:
            left = self._waiting + self._in_flight
            return len(left) <= but and all(rpc.lane is None for rpc in left)

        self._wait_until(few_are_left)

    def call_in_parts(self, what: str, call: Callable[[Any], Any], devices: list[Any]) -> Any:
        """Return the list that `call(devices)` would. It goes before the calls that wait."""
        if self.most == 1:
            return call(devices)
        count = max(1, min(self._limit // 2, len(devices)))  # the other half is for reports
        parts = [devices[start::count] for start in range(count)]
        answered: list[Rpc] = []
        rpcs = [Rpc(what, partial(call, p), answered.append, devices=len(p)) for p in parts]
        self._waiting[:0] = rpcs
        self._wait_until(lambda: len(answered) == count)
        return [item for rpc in rpcs for item in rpc.outcome()]

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._start_some()
        while not condition():
            rpc = self._take_answer()
            rpc.then(rpc)
            self._start_some()

    def _start_some(self) -> None:
        if any(map(self._is_slow, self._in_flight)):
            self._limit = 1
        for rpc in list(self._waiting):
            if len(self._in_flight) >= self._limit:
                return
            if rpc.lane is None or all(rpc.lane != other.lane for other in self._in_flight):
                self._waiting.remove(rpc)
                if rpc.is_wanted():
                    rpc.began = self._clock()
                    start_thread(partial(self._make, rpc))
                    self._in_flight.append(rpc)

    def _make(self, rpc: Rpc) -> None:
        try:
            rpc.result = rpc.call()
        except BaseException as error:  # eventlet's Timeout is no Exception
            rpc.error = error
        self._answers.put(rpc)

    def _take_answer(self) -> Rpc:
        with self._activity.doing(self._in_flight[0].what):
            rpc = self._answers.get()
        self._in_flight.remove(rpc)
        self._limit = 1 if rpc.error or self._is_slow(rpc) else min(self._limit + 1, self.most)
        return rpc

    def _is_slow(self, rpc: Rpc) -> bool:
        return self._clock() - rpc.began > SLOW * rpc.devices


def start_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="l2-scanner-rpc", daemon=True).start()
