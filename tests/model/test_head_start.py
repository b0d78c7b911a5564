"""On a full host a firewall update takes seconds, and each look after it a good part of one."""

import pytest


@pytest.fixture
def looks(cloud, ports, monkeypatch):
    """From now on an update takes 3 s. For each look: the seconds since, and who was ACTIVE."""
    survey, firewall = cloud.loop._scanner_daemon._upkeep.survey, cloud.loop.sg_agent.firewall
    look, apply, ends, seen = survey.look, firewall.filter_defer_apply_off, [], []

    def apply_slowly():
        apply()
        cloud.clock.now += 3
        ends.append(cloud.clock.now)

    def note_look(*what):
        if ends:
            seen.append((cloud.clock.now - ends[0], cloud.server.count_active("net1")))
        return look(*what)

    monkeypatch.setattr(firewall, "filter_defer_apply_off", apply_slowly)
    monkeypatch.setattr(survey, "look", note_look)
    return seen


def test_a_new_port_is_active_before_the_looks_that_its_update_has_caused(cloud, ports, looks):
    cloud.boot()
    cloud.run(10)

    seconds, active = looks[0]
    assert active == len(ports) + 1 and seconds < 0.4


def test_a_port_that_the_server_keeps_waiting_holds_them_up_for_half_a_second(cloud, looks):
    cloud.calls.delay = lambda call: 4 if "details" in call.what else 0.02
    cloud.boot()
    cloud.run(20)

    assert looks[0][0] == pytest.approx(0.5, abs=0.05)
