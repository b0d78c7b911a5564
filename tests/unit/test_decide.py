"""One test for each row of the table of transitions, and for the steps between the rows."""

import dataclasses

import pytest

from scanner import Link
from scanner.agent import Fit
from scanner.agent.decide import Action, Facts, State, decide, failed, succeeded
from tests.helpers import SERVER, make_port, vm_port

GRACE = 5
PORT = make_port(1)
LINK = Link(PORT.device, 7, None, "tun", 3, 1500, True)
THERE = Facts(True, PORT, LINK, stamp=7)
NO_DEVICE = THERE._replace(link=None, stamp=None)
ADMIN_DOWN = THERE._replace(port=dataclasses.replace(PORT, admin_state_up=False))


def step(state, facts):
    """Decide, let any action work, and return the new state and its events."""
    plan = decide(state, facts, GRACE)
    if plan.action is not Action.NONE:
        plan = succeeded(plan)
    return plan.state, [f"{event.event} {event.reason}" for event in plan.events]


def events_of(*history):
    """Return the events of the last facts in `history`."""
    state = State()
    for facts in history:
        state, events = step(state, facts)
    return events


def test_a_device_that_went_is_unplugged():
    assert events_of(THERE, NO_DEVICE) == ["unplugged removed"]


def test_a_device_at_the_first_start_is_present():
    assert events_of(THERE._replace(first_start=True)) == ["plugged present"]


def test_a_device_that_came_is_added():
    assert events_of(NO_DEVICE, THERE) == ["plugged added"]


def test_a_new_stamp_is_a_replug():
    assert events_of(THERE, THERE._replace(stamp=8)) == ["unplugged replugged", "plugged replugged"]


def test_a_binding_that_comes_goes_or_passes_to_another_server():
    unbound = THERE._replace(bound=False, port=None)
    first, second = (THERE._replace(port=vm_port(1, device_id=id)) for id in (SERVER, "other"))

    assert events_of(unbound, THERE) == ["plugged bound"]
    assert events_of(THERE, unbound) == ["unplugged unbound"]
    assert events_of(first, second) == ["unplugged unbound", "plugged bound"]


def test_the_admin_state():
    assert events_of(THERE, ADMIN_DOWN) == ["unplugged admin"]
    assert events_of(ADMIN_DOWN, THERE) == ["plugged admin"]


def test_lost_events_plug_a_plugged_port_again():
    assert events_of(THERE, THERE._replace(events_were_lost=True)) == ["plugged resync"]
    assert events_of(ADMIN_DOWN, ADMIN_DOWN._replace(events_were_lost=True)) == []


def test_the_first_row_that_fits_gives_the_reason():
    assert events_of(THERE, ADMIN_DOWN._replace(stamp=8)) == ["unplugged replugged"]


def test_no_change_is_no_event_and_no_action():
    state, _ = step(State(), THERE)

    assert decide(state, THERE, GRACE) == (state, [], Action.NONE, None)


@pytest.mark.parametrize(
    ("seconds", "events"), [(0.05, []), (0.1, ["unplugged drift", "plugged drift"])]
)
def test_drift_waits_for_a_delete(seconds, events):
    cut = THERE._replace(fit=Fit.CUT)

    assert events_of(THERE, cut, cut._replace(now=seconds)) == events


@pytest.mark.parametrize(("seconds", "events"), [(GRACE - 1, []), (GRACE, ["plugged added"])])
def test_a_hypervisor_has_time_to_attach_its_tap(seconds, events):
    loose = THERE._replace(port=vm_port(1), link=LINK._replace(master=None), fit=Fit.CUT)

    assert events_of(loose, loose._replace(now=seconds)) == events


def test_a_port_is_reported_failed_once_when_it_is_parked():
    state, reported = State(), []
    for parked in (False, True, True):
        plan = failed(decide(state, THERE, GRACE), "no luck", parked)
        state = plan.state
        reported.append([event.event for event in plan.events])

    assert reported == [[], ["failed"], []]
