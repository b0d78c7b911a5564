"""How far the running batch has got with each of its devices. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from scanner.core.retry import Clock
from scanner.core.timings import DELETE_GRACE
from scanner.neutron.backlog import Backlog, Batch, Todo
from scanner.neutron.faults import Failed, is_from_server

Stock = Callable[[Any], Any]  # one of Neutron's own methods, bound to the loop

_SLOW_FAILURE = 5.0  # seconds; probably a timeout, which the next device would meet too


class Progress:
    """A device is unsettled until it is done, has failed, or is left for a later batch."""

    def __init__(
        self,
        batch: Batch,
        current: set[Any],
        backlog: Backlog,
        clock: Clock,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self.batch = batch
        self.current = current  # the devices of the scan before it
        self.began = clock()
        self.unsettled = {device for device, todo in batch.items() if todo != Todo.REMOVE_FILTERS}
        self.filtered: set[Any] = set()
        self.failures: list[Failed] = []
        self.any_worked = False
        self.cut_short = False
        self._backlog = backlog
        self._clock = clock
        self._is_stopping = is_stopping

    @property
    def must_end(self) -> bool:
        return self.cut_short or self._is_stopping()

    def step_done(self, device: Any, step: Todo) -> None:
        """Note one step of a device that has more to come in this batch."""
        self._backlog.done(device, step)

    def done(self, device: Any, steps: Todo) -> None:
        self.unsettled.discard(device)
        self.any_worked = True
        self._backlog.done(device, steps)

    def leave_for_later(self, devices: Iterable[Any]) -> None:
        for device in self.unsettled.intersection(devices):
            self.unsettled.remove(device)
            if device in self.filtered:  # or a batch that often gives way would do little else
                self._backlog.done(device, Todo.FILTER)

    def postpone(self, device: Any) -> None:
        """Leave a device that seems to be going, until a scan can tell."""
        if device in self.unsettled:
            self.unsettled.remove(device)
            self._backlog.postpone(device, DELETE_GRACE)

    def fail(
        self,
        devices: set[Any],
        error: Exception | None,
        by_server: bool = False,
        began: float | None = None,
    ) -> None:
        by_server = by_server or is_from_server(error)
        self.failures.append(Failed(devices & self.batch.keys(), error, by_server))
        self.unsettled -= devices
        if began is not None and self._clock() - began > _SLOW_FAILURE:
            self.cut_short = True
