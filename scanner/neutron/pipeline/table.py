"""The steps, one row each.

A new or updated device takes FILTER and FETCH, and then the steps that are `after_fetch`. One that
goes takes DOWN and UNFILTER. A rebuild takes DOWN and then starts as new, whether or not a scan saw
the tap gone: only ACTIVE -> DOWN tells Nova of an unplug, so that report comes before the details.

Of the steps that a device needs, it takes the first in this table. So it is reported before its
details are fetched again. `backlog` says which device goes next.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable

from scanner.neutron.common.jobs import Job
from scanner.neutron.pipeline.device import Batch, Device
from scanner.neutron.pipeline.steps import Steps

ALL = sys.maxsize


class Needs(enum.Enum):
    """What must be free for a step to start."""

    NOTHING = enum.auto()
    SERVER = enum.auto()  # room for one more call
    FIREWALL = enum.auto()  # it takes one update at a time, and rests after each


@dataclasses.dataclass(frozen=True)
class Row:
    run: Callable[[Steps, Batch], Job | None]
    queued: str  # `status` says "it has waited 12 s for its turn ..."
    running: str  # or "it has waited 12 s for ..."
    batch_size: int = 1
    needs: Needs = Needs.NOTHING
    closes_hole: bool = False  # until it has run, a tap may pass too much; so it goes first
    # It waits until no earlier work is left, even work that is held up, so that its batch grows.
    gathers: bool = False
    # Not for a device that is being deleted: BUILD -> DOWN would hide its unplug from Nova.
    needs_link: bool = False
    # Asked once for each device that FETCH has been through, bound or not: does it need this step?
    after_fetch: Callable[[Steps, Device], bool] | None = None


class Step(enum.Enum):
    DOWN = Row(
        Steps.report_down,
        queued="to be reported down",
        running="the server to take its down report",
        needs=Needs.SERVER,
    )
    UNFILTER = Row(
        Steps.unfilter,
        queued="to lose its filters",
        running="iptables and ebtables",
        batch_size=64,
        gathers=True,
    )
    PROTECT = Row(
        Steps.protect,
        queued="to get its anti-spoofing",
        running="ebtables",
        batch_size=ALL,
        closes_hole=True,
        after_fetch=Steps.has_port_or_old_rules,
    )
    WIRE = Row(
        Steps.wire,
        queued="to be wired",
        running="its wiring",
        after_fetch=Steps.has_port,
    )
    LIMIT = Row(
        Steps.limit,
        queued="to get its QoS limits",
        running="the server to send its QoS policy",
        needs=Needs.SERVER,
        after_fetch=Steps.has_policy,
    )
    REPORT = Row(
        Steps.report,
        queued="to be reported",
        running="the server to take its report",
        needs=Needs.SERVER,
        needs_link=True,
        after_fetch=Steps.has_port,
    )
    FILTER = Row(
        Steps.filter,
        queued="to get its filters",
        running="the server to send its security groups",
        batch_size=ALL,
        needs=Needs.FIREWALL,
        closes_hole=True,
    )
    FETCH = Row(
        Steps.fetch,
        queued="to be fetched",
        running="the server to send its details",
        batch_size=8,
        needs=Needs.SERVER,
        needs_link=True,
    )
    # It is no device's step, so that a port whose own call is lost still follows its groups.
    REFRESH = Row(
        Steps.refresh_groups,
        queued="to follow a change to security groups",
        running="the server to send the changed security groups",
        needs=Needs.FIREWALL,
        closes_hole=True,
    )

    def __init__(self, row: Row) -> None:
        self.row = row
        self.position = len(type(self).__members__)

    def __lt__(self, other: Step) -> bool:
        return self.position < other.position

    __hash__ = object.__hash__  # an enum's own is slow


SET_UP = Step.FILTER, Step.FETCH
AFTER_FETCH = tuple(step for step in Step if step.row.after_fetch)
