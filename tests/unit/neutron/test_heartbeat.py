import json

import pytest

import scanner
from scanner.neutron import heartbeat


def test_it_names_the_version_and_a_few_parked_devices():
    configuration = {"devices": 50}
    parked = {f"tap{number:02}\n": "no luck" for number in range(50)}
    heartbeat.update(configuration, parked, None, {"events": 7}, {"brq1": "it is gone"})

    assert configuration.pop("scanner_parked") == {f"tap0{n}\\n": "no luck" for n in range(10)}
    assert configuration == {
        "devices": 50,
        "parked_devices": 50,
        "scanner_damage": {"brq1": "it is gone"},
        "scanner_events": 7,
        "scanner_stuck": False,
        "scanner_version": scanner.__version__,
    }


@pytest.mark.parametrize("theirs", [0, 3000, 4000, 4060])
def test_it_always_fits_the_servers_column(theirs):
    configuration = {"mappings": "x" * theirs}
    for _ in range(2):
        parked = dict.fromkeys(range(1000), "\U0001f4a5" * 500)
        heartbeat.update(configuration, parked, "for ever" * 500, {"events": 7}, parked)
        configuration["devices"] = 1000

        assert len(json.dumps(configuration)) <= 4095
        assert len(configuration["mappings"]) == theirs


@pytest.mark.parametrize(("verdict", "why"), [(heartbeat.SOUND, None), ("no luck", "no luck")])
def test_it_carries_the_verdict(verdict, why):
    configuration = {}
    heartbeat.update(configuration, {}, None, {}, {}, verdict)

    assert (configuration["scanner_sound"], configuration["scanner_why"]) == (not why, why)
