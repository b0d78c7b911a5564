from hypothesis import given
from hypothesis import strategies as st

from scanner import Link
from scanner.core.tracker import Tracker

STEPS = st.lists(
    st.tuples(st.integers(1, 4), st.sampled_from([None, "a", "b"]), st.booleans(), st.booleans()),
    max_size=30,
)


def link(ifindex, mac, up=False):
    return Link(f"tap{ifindex}", ifindex, mac, "tun", None, 1500, up)


@given(STEPS)
def test_a_stamp_lasts_exactly_as_long_as_one_link_stands_for_the_device(steps):
    tracker, kernel, used, scanned = Tracker("mac"), {}, set(), {}
    for ifindex, mac, up, scan in steps:
        old_links, old_stamps = dict(tracker.links), dict(tracker.stamps)
        is_news = kernel.get(ifindex) != link(ifindex, mac, up)
        kernel[ifindex] = mac and link(ifindex, mac, up)
        tracker.update(ifindex, kernel[ifindex])

        standing, macs = tracker.links, {each.mac for each in kernel.values() if each}
        assert tracker.current == set(tracker.stamps) == set(standing) == macs
        assert all(each == kernel[each.ifindex] and each.mac == d for d, each in standing.items())
        for device, old in old_links.items():
            if (now := kernel[old.ifindex]) and now.mac == device:
                gives_way = mac == device and up and not now.up and is_news
                assert standing[device].ifindex == (ifindex if gives_way else old.ifindex)
        for device, stamp in tracker.stamps.items():
            if device in old_links and old_links[device].ifindex == standing[device].ifindex:
                assert stamp == old_stamps[device]
            else:
                assert stamp not in used and stamp % 2**32 == standing[device].ifindex
            used.add(stamp)
        changed = tracker.changed_since(tracker.scanned_at)
        assert tracker.has_changes() == bool(tracker.stamps != scanned or changed)
        if scan:
            tracker.mark_scanned()
            scanned = dict(tracker.stamps)


def test_stamps_of_the_first_dump_are_bare_in_any_order():
    tracker = Tracker()
    tracker.replace([link(9, "a"), link(2, "b")])

    assert tracker.stamps == {"tap9": 9, "tap2": 2}


def test_nothing_is_kept_of_dead_devices_even_without_a_scan():
    tracker = Tracker("mac")
    for ifindex in range(1, 100, 2):
        for index, up in ((ifindex, False), (ifindex + 1, False), (ifindex + 1, True)):
            tracker.update(index, link(index, str(ifindex), up))
        tracker.update(ifindex, None)
        tracker.update(ifindex + 1, None)

    assert not any(value for value in vars(tracker).values() if isinstance(value, (dict, set)))


def test_a_device_keeps_the_link_that_is_in_use():
    tracker, mac = Tracker("mac"), "fa:16:3e:00:00:01"

    def standing_after(ifindex, up):
        link = None if up is None else Link(f"macvtap{ifindex}", ifindex, mac, None, None, 1500, up)
        tracker.update(ifindex, link)
        return tracker.stamps[mac]

    assert standing_after(1, True) == 1
    assert [standing_after(2, up) for up in (False, True, None)] == [1, 1, 1]
    # A rebuild that leaves the old link behind, and down.
    assert [standing_after(*step) for step in [(1, False), (3, False), (3, True)]] == [1, 1, 3]
    assert standing_after(1, None) == 3
