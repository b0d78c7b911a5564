"""What to report and do about one device. Facts in, values out; no I/O."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

from scanner.agent.port import Port
from scanner.agent.wiring import Fit
from scanner.core.link import Link
from scanner.core.timings import DELETE_GRACE
from scanner.notify.event import FAILED, PLUGGED, UNPLUGGED


class State(NamedTuple):
    """What the agent remembers of one device name."""

    bound: bool = False  # always true where the agent only observes
    port: Port | None = None
    stamp: int | None = None
    ifindex: int | None = None
    plugged: bool = False  # as last reported
    plug_reason: str | None = None  # the reason that the next plugged will give
    attached: bool = False  # this incarnation has been on a bridge
    wired: Port | None = None  # given to the wiring, and not yet taken back
    failed: bool = False  # reported for this incarnation and these settings
    # These three are not stored.
    applied: bool = False  # the wiring has done this incarnation and these settings
    drift_since: float | None = None
    unattached_since: float | None = None


class Facts(NamedTuple):
    """What is true of that name now."""

    bound: bool
    port: Port | None
    link: Link | None
    stamp: int | None
    fit: Fit = Fit.WIRED
    first_start: bool = False
    events_were_lost: bool = False
    now: float = 0.0


class PendingEvent(NamedTuple):
    """An event, before the journal numbers it."""

    event: str
    reason: str
    port: Port | None
    ifindex: int | None


class Action(enum.Enum):
    NONE = enum.auto()
    PREPARE = enum.auto()
    WIRE = enum.auto()
    UNWIRE = enum.auto()


class Plan(NamedTuple):
    state: State
    events: list[PendingEvent]
    action: Action = Action.NONE
    look_again_at: float | None = None


def _binding(of: State | Facts) -> object:
    # A port that passes to another server is a new binding: that server waits.
    return (of.port.id, of.port.server_id) if of.port else of.bound


def _admin_up(of: State | Facts) -> bool:
    return of.port is None or of.port.admin_state_up


# The first row that fits gives the reason of an unplugged, and of the next plugged.
_TRANSITIONS: tuple[tuple[Callable[[State, Facts], bool], str | None, str | None], ...] = (
    (lambda was, now: now.stamp is None, "removed", None),
    (lambda was, now: was.stamp is None and now.first_start, None, "present"),
    (lambda was, now: was.stamp is None, None, "added"),
    (lambda was, now: was.stamp != now.stamp, "replugged", "replugged"),
    (lambda was, now: _binding(was) != _binding(now), "unbound", "bound"),
    (lambda was, now: _admin_up(was) != _admin_up(now), "admin", "admin"),
    (lambda was, now: was.plugged and now.events_were_lost, None, "resync"),
)


def is_new_problem(was: State, now: Facts) -> bool:
    """Tell whether past failures say nothing about this incarnation and these settings."""
    return was.stamp != now.stamp or was.port != now.port


def decide(was: State, now: Facts, attach_grace: float) -> Plan:
    """Return the new state, what to report at once, and what to try."""
    state, events = _transition(was, now)
    port, link = now.port, now.link
    if state.wired and (link is None or port is None or port.id != state.wired.id):
        return Plan(state, events, Action.UNWIRE)
    if port is None:
        return _report_plugged(Plan(state, events)) if now.bound and link else Plan(state, events)
    if link is None:
        return Plan(state, events, Action.PREPARE if port.is_compute else Action.NONE)

    # New settings that call for another bridge are not drift.
    worked = (state.plugged or state.applied) and was.port and was.port.bridge == port.bridge
    if now.fit is Fit.CUT and worked and (port.admin_state_up or not link.up):
        drift_since = now.now if state.drift_since is None else state.drift_since
        if now.now < drift_since + DELETE_GRACE:
            return Plan(
                state._replace(drift_since=drift_since),
                events,
                Action.NONE,
                drift_since + DELETE_GRACE,
            )
        if state.plugged:
            events.append(PendingEvent(UNPLUGGED, "drift", port, state.ifindex))
            state = state._replace(plugged=False, plug_reason="drift")
    state = state._replace(drift_since=None)

    # libvirt fails if somebody else attaches its tap first.
    if now.fit is Fit.CUT and port.hypervisor_attaches and not state.attached:
        unattached_since = now.now if state.unattached_since is None else state.unattached_since
        state = state._replace(unattached_since=unattached_since)
        if now.now < unattached_since + attach_grace:
            return Plan(state, events, Action.PREPARE, unattached_since + attach_grace)

    if state.applied and now.fit is Fit.WIRED:
        return _report_plugged(Plan(state, events))
    return Plan(state._replace(applied=False), events, Action.WIRE)


def succeeded(plan: Plan) -> Plan:
    """Return `plan` as it stands once its action has worked."""
    state = plan.state._replace(failed=False)
    if plan.action is Action.WIRE:
        state = state._replace(wired=state.port, applied=True, attached=True, unattached_since=None)
        return _report_plugged(plan._replace(state=state))
    if plan.action is Action.UNWIRE:
        state = state._replace(wired=None)
    return plan._replace(state=state)


def failed(plan: Plan, error: str, parked: bool) -> Plan:
    """Return `plan` as it stands once its action has failed."""
    state = plan.state
    if plan.action is Action.WIRE:  # half a wiring needs cleaning up too
        state = state._replace(wired=state.port)
    if not parked or state.failed:
        return plan._replace(state=state)
    port = state.wired if plan.action is Action.UNWIRE else state.port
    event = PendingEvent(FAILED, error, port, state.ifindex)
    return plan._replace(state=state._replace(failed=True), events=[*plan.events, event])


def _transition(was: State, now: Facts) -> tuple[State, list[PendingEvent]]:
    events = []
    plugged, plug_reason = was.plugged, was.plug_reason
    for fits, unplug_reason, next_plug_reason in _TRANSITIONS:
        if fits(was, now):
            if plugged and unplug_reason:
                events.append(PendingEvent(UNPLUGGED, unplug_reason, was.port, was.ifindex))
                plugged = False
            plug_reason = next_plug_reason
            break
    same_incarnation, same_problem = was.stamp == now.stamp, not is_new_problem(was, now)
    state = State(
        bound=now.bound and bool(now.port or now.link),  # or an observed device would stay for ever
        port=now.port,
        stamp=now.stamp,
        ifindex=now.link.ifindex if now.link else None,
        plugged=plugged,
        plug_reason=plug_reason,
        attached=(same_incarnation and was.attached) or bool(now.link and now.link.master),
        wired=was.wired,
        failed=same_problem and was.failed,
        applied=same_problem and was.applied and not now.events_were_lost,
        drift_since=was.drift_since if same_incarnation else None,
        unattached_since=was.unattached_since if same_incarnation and now.port else None,
    )
    return state, events


def _report_plugged(plan: Plan) -> Plan:
    state = plan.state
    if state.plug_reason is None or not _admin_up(state):
        return plan
    event = PendingEvent(PLUGGED, state.plug_reason, state.port, state.ifindex)
    return plan._replace(
        state=state._replace(plugged=True, plug_reason=None), events=[*plan.events, event]
    )
