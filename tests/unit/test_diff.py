import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scanner import diff_devices

DEVICES = st.sets(st.integers(0, 5))
STAMPS = st.dictionaries(st.integers(0, 5), st.none() | st.integers(0, 2))
HISTORIES = st.lists(st.tuples(DEVICES, STAMPS, DEVICES, st.booleans()), max_size=6)


def test_a_stamp_to_none_and_back_is_updated_both_times():
    first = diff_devices(None, ["tap0"], {"tap0": 1})
    second = diff_devices(first, ["tap0"], {"tap0": None})
    third = diff_devices(second, ["tap0"], {"tap0": 2})

    assert (second["updated"], second.replugged) == ({"tap0"}, set())
    assert third["updated"] == third.replugged == {"tap0"}


@given(HISTORIES)
def test_each_device_is_reported_as_the_rules_say(history):
    previous = None
    for current, stamps, marks, sync in history:
        kept = copy.deepcopy((previous, current, stamps, marks))
        info = diff_devices(previous, current, stamps, marks, sync)
        was = previous or diff_devices(None, (), {})

        assert (previous, current, stamps, marks) == kept
        assert set(info) == {"current", "added", "updated", "removed", "timestamps"}
        assert (info["current"], info["timestamps"]) == (current, stamps)
        assert len({id(value) for value in (*info.values(), current, stamps, marks)}) == 8
        for d in range(6):
            here, there = d in current, d in was["current"]
            differs = d in stamps and d in was["timestamps"] and stamps[d] != was["timestamps"][d]
            reborn = differs and stamps[d] is not None
            assert (d in info["added"]) == (here and (sync or not there))
            assert (d in info["removed"]) == (
                not here and (there or (sync and d in was["removed"]))
            )
            assert (d in info["updated"]) == (
                here and (d in marks or differs or (sync and d in was["updated"]))
            )
            assert (d in info.replugged) == (here and (reborn or (sync and d in was.replugged)))
        previous = info


def test_any_mapping_with_the_keys_serves_as_previous():
    previous = {"current": ["a", "b"], "removed": ("c",), "updated": [], "timestamps": {}}

    assert diff_devices(previous, iter("a"), {}, sync=True)["removed"] == {"b", "c"}


def test_a_bare_string_is_not_taken_for_its_letters():
    with pytest.raises(TypeError, match="collection of devices"):
        diff_devices(None, "tap0", {})
