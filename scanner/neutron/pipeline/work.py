"""What the backlog knows of one device."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scanner.neutron.pipeline.table import Step


@dataclasses.dataclass(eq=False)
class Work:
    """Steps read it. Only the backlog changes it."""

    device: str
    since: float
    number: int  # keeps the order of work that came together
    todo: set[Step] = dataclasses.field(default_factory=set)
    running: Step | None = None
    has_link_changed: bool = False  # its link came or went after the running step began
    is_new: bool = False  # "added", to Neutron
    is_back: bool = False  # it may have an earlier link's rules
    is_gone: bool = False
    has_appeared: bool = False  # we saw its link come, at `since`, so its time to ACTIVE is known
    is_updated_often: bool = False  # an update came even while it was getting its filters
    has_uplink_come: bool = False  # during this attempt, so a failure is retried at once
    deadline: float = math.inf
    not_before: float = 0.0
    unfilter_at: float = 0.0
    batch_limits: dict[Step | None, int] = dataclasses.field(default_factory=dict)  # by failed step
    version: int = -1  # its entries in the queues and timers that have another are outdated


Batch = list[Work]


class SomeFailedError(Exception):
    """A step has worked for all of its devices but these."""

    def __init__(self, causes: dict[str, str]) -> None:
        self.causes = causes


class NotYetError(Exception):
    """A step is to run again in some seconds. It does not count as a failure."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
