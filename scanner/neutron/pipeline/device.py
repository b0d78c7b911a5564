"""What a step knows of the devices in its batch, and what it can say about them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence


class Life(enum.Enum):
    """What has happened to a device since it was last set up."""

    KNOWN = enum.auto()  # nothing: only its port is updated
    FOUND = enum.auto()  # the agent has started or is in a sync, and takes it as new
    APPEARED = enum.auto()  # we saw its link come
    RECREATED = enum.auto()  # one scan saw a new link in place of the old
    RETURNED = enum.auto()  # it is new, but an earlier link of its name was not cleared up yet
    GONE = enum.auto()

    @property
    def is_new(self) -> bool:
        """Tell whether Neutron would call it "added"."""
        return self in (Life.FOUND, Life.APPEARED, Life.RETURNED)

    @property
    def is_back(self) -> bool:
        """Tell whether it may still have an earlier link's rules."""
        return self in (Life.RECREATED, Life.RETURNED)

    def after_a_new_link(self, has_replaced_one: bool) -> Life:
        if not has_replaced_one:
            return Life.RETURNED if self is Life.GONE else Life.APPEARED
        return Life.RETURNED if self.is_new else Life.RECREATED

    def after_a_sync(self) -> Life:
        return {Life.KNOWN: Life.FOUND, Life.RECREATED: Life.RETURNED}.get(self, self)


@dataclasses.dataclass(eq=False)
class Device:
    """Steps read it. Only the backlog changes it."""

    name: str
    since: float  # when its link came or went, or its update began
    life: Life = Life.KNOWN
    # The backlog numbers its events. These are when its link last came or went, and when its
    # running step began.
    link_event: int = -1
    step_event: int = -1

    @property
    def has_link_changed(self) -> bool:
        """Tell whether the running step began on an earlier link."""
        return self.link_event > self.step_event


Batch = Sequence[Device]


class SomeFailedError(Exception):
    """A step has worked for all of its devices but these."""

    def __init__(self, causes: dict[str, str]) -> None:
        self.causes = causes


class NotYetError(Exception):
    """A step is to run again in some seconds. It does not count as a failure."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
