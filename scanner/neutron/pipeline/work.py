"""What the backlog knows of one device."""

from __future__ import annotations

import dataclasses
import math

from scanner.neutron.pipeline.device import Device, Life
from scanner.neutron.pipeline.table import AFTER_FETCH, Step

_MOST_DOWN_ATTEMPTS = 2  # for a re-created device, whose wiring waits for that report


@dataclasses.dataclass(eq=False)
class Work(Device):
    number: int = 0  # keeps the order of work that came together
    todo: set[Step] = dataclasses.field(default_factory=set)
    running: Step | None = None
    # An update came even while it was getting its filters, so this step need not wait for the next.
    overtaking: Step | None = None
    fetch_event: int = -1  # when its last FETCH began
    deadline: float = math.inf
    not_before: float = 0.0
    unfilter_at: float = 0.0
    batch_limits: dict[Step | None, int] = dataclasses.field(default_factory=dict)  # by failed step
    version: int = -1  # its entries in the queues and timers that have another are outdated

    def step_to_repeat(self) -> Step | None:
        """Return the running step, unless a new link has brought steps of its own."""
        return self.running if self.running is Step.DOWN or not self.has_link_changed else None

    def retry_start(self, attempts: int = 0) -> Step | None:
        """Return the step at which a retry starts, after that many failed `attempts`."""
        step = self.step_to_repeat()
        if step is Step.DOWN and self.life is not Life.GONE and attempts >= _MOST_DOWN_ATTEMPTS:
            return None
        # Old details are not tried again: the port may have changed, or been mended.
        return Step.FETCH if step in AFTER_FETCH else step
