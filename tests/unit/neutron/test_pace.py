"""When an area of the host is looked at."""

import pytest

from scanner.neutron.host.pace import Pace

PERIOD = 10


@pytest.fixture
def pace(clock):
    clock.now = 0.0
    return Pace(PERIOD, clock)


@pytest.mark.parametrize(
    ("changes", "due_at"),
    [([], PERIOD), ([0], 0.25), ([1, 1.2], 1.45), ([1, 1.2, 1.4, 1.55], 1.6), ([9.9], PERIOD)],
    ids=["none", "one", "two", "endless", "just before the poll"],
)
def test_a_look_is_due_once_a_change_has_settled(pace, clock, changes, due_at):
    for at in changes:
        clock.now = at
        pace.note_change()

    assert pace.due_at == pytest.approx(due_at) and pace.has_changed is bool(changes)


@pytest.mark.parametrize(
    ("changed_at", "looked_at", "has_settled", "next_at"),
    [(1, 1.25, True, PERIOD), (9, 10, True, 20), (9.875, 10, False, 10.125)],
)
def test_a_look_takes_only_what_is_due(pace, clock, changed_at, looked_at, has_settled, next_at):
    clock.now = changed_at
    pace.note_change()
    clock.now = looked_at

    assert pace.begin_look() is has_settled
    assert (pace.due_at, pace.has_changed, pace.is_poll_due) == (next_at, not has_settled, False)


@pytest.mark.parametrize(
    ("took", "longest", "due_at"),
    [(0.001, 5, 0.376), (0.02, 5, 1.125), (0.5, 5, 5.125), (1, 60, PERIOD)],
)
def test_a_change_waits_for_the_rest_but_a_poll_does_not(pace, clock, took, longest, due_at):
    clock.now = 0.125 + took
    pace.rest(0.125, longest)
    pace.note_change()
    assert pace.due_at == pytest.approx(due_at)

    pace.end_rest()
    assert pace.due_at == pytest.approx(clock.now + 0.25)


@pytest.mark.parametrize(("looked_at", "next_at"), [(10.7, 20), (19.9, 20), (20, 30), (47, 50)])
def test_a_late_poll_does_not_shift_the_later_ones(pace, clock, looked_at, next_at):
    clock.now = looked_at
    pace.begin_look()

    assert pace.due_at == next_at
