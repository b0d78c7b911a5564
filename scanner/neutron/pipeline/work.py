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
    has_appeared: bool = False  # at `since`, and was not just found by a sync
    is_updated_often: bool = False  # an update came even while it was getting its filters
    may_be_cured: bool = False  # by a link that came after its details were fetched
    deadline: float = math.inf
    not_before: float = 0.0
    unfilter_at: float = 0.0
    batch_limits: dict[Step | None, int] = dataclasses.field(default_factory=dict)  # by failed step
    ticket: int = -1  # of its valid entries in the queues or among the timers


Batch = list[Work]


class SomeFailedError(Exception):
    """A step has worked for all of its devices but these."""

    def __init__(self, causes: dict[str, str]) -> None:
        self.causes = causes


class NotYetError(Exception):
    """A step is to run again in some seconds. It does not count as a failure."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
