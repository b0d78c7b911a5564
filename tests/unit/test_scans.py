"""Both kinds of scan, against the plain diff."""

import itertools
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scanner import Link, diff_devices
from scanner.core import scans
from scanner.core.tracker import Tracker

NAMES = st.sampled_from("abc")
MESSAGES = st.lists(st.tuples(st.integers(1, 4), st.none() | NAMES, st.booleans()), max_size=5)
ROUNDS = st.lists(st.tuples(MESSAGES, st.booleans(), st.sets(NAMES)), max_size=6)


def link(name, ifindex, up=False):
    return Link(name, ifindex, None, "tun", None, 1500, up)


def feed(tracker, messages, lost):
    for ifindex, name, up in messages:
        tracker.update(ifindex, name and link(name, ifindex, up))
    if lost:
        tracker.replace(list(tracker.links.values()))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("stamps", [{}, {"a": None}, {"a": 1}, {"a": 2}])
def test_an_edited_previous_is_honoured(listed, stamps):
    there, gone, reborn = [(1, "a", False)], [(1, None, False)], [(1, None, False), (2, "a", False)]
    for before, since in itertools.product([[], there], [[], there, gone, reborn]):
        tracker = Tracker()
        feed(tracker, before, lost=False)
        previous = scans.whole(tracker, set(), None, False)
        previous.update(current={"a"} if listed else set(), timestamps=dict(stamps))
        tracker.mark_scanned()
        feed(tracker, since, lost=False)
        expected = diff_devices(previous, tracker.current, tracker.stamps)
        info = scans.whole(tracker, set(), previous, False)

        assert (info, info.replugged) == (expected, expected.replugged)
        assert (bool(previous["current"]), previous["timestamps"]) == (listed, stamps)


@given(ROUNDS)
def test_the_changes_are_the_news_of_a_whole_scan(rounds):
    tracker, previous = Tracker(), diff_devices(None, (), {})
    for messages, lost, marks in rounds:
        feed(tracker, messages, lost)
        as_a_list = {**previous, "current": list(previous["current"])}
        info, news = scans.whole(tracker, marks, as_a_list, False), scans.changes(tracker, marks)
        there = info["added"] | info["updated"] | info.changed

        assert scans.whole(tracker, marks, previous, False) == info
        assert news[:3] == (info["added"], info["updated"], info["removed"])
        assert (news.replugged, news.changed) == (info.replugged, info.changed)
        assert news.links == {device: info.links[device] for device in there}
        assert news.timestamps == {device: info["timestamps"][device] for device in there}
        assert news.removed_links == dict.fromkeys(info["removed"], mock.ANY)
        assert bool(news) == tracker.has_changes() or marks
        tracker.mark_scanned()
        previous = info


def test_each_scan_keeps_the_links_of_its_own_instant():
    tracker, taken = Tracker(), []
    for number in range(1, 300):
        tracker.update(number, link(f"tap{number}", number))
        tracker.update(number // 2, link(f"tap{number // 2}", number // 2, up=True))
        tracker.update(number // 3, None)
        taken.append((scans.whole(tracker, set(), None, False), dict(tracker.links)))

    assert all(info.links == links for info, links in taken)
