import contextlib
import dataclasses

import pytest

from tests.functional.rig import GRACE, Rig
from tests.helpers import BRIDGE, make_port, vm_port

PORT, OTHER, VM = make_port(1), make_port(2), vm_port(3)
DRIFT = ["unplugged drift", "plugged drift"]


@pytest.fixture
def rig(host, clock):
    with contextlib.closing(Rig(host, clock)) as rig:
        yield rig


def failing_for(*ports):
    def hook(port):
        if port.id in {each.id for each in ports}:
            raise RuntimeError("no luck")

    return hook


def test_a_device_that_comes_to_a_bound_port_is_wired_in_one_round(host, rig):
    port = make_port(1, mtu=1450)
    rig.bind(port)
    assert rig.run() == []

    tap = host.add_tap(port.device)

    assert rig.run(600) == ["plugged added"]
    assert (rig.events[0].port_id, rig.events[0].ifindex) == (port.id, tap.ifindex)
    assert rig.is_wired(port) and rig.wiring.wired == [port]


def test_a_port_that_is_bound_to_an_existing_device_is_plugged(host, rig):
    untouched = host.add_tap(PORT.device)
    assert rig.run(600) == [] and host.link(PORT.device) == untouched

    rig.bind(PORT)

    assert rig.run() == ["plugged bound"] and rig.is_wired(PORT)


def test_the_devices_coming_wins_over_the_binding(host, rig):
    rig.bind(PORT)
    host.add_tap(PORT.device)

    assert rig.run() == ["plugged added"]


def test_unbinding_reports_unplugged_and_leaves_the_link(rig):
    rig.plug(PORT)
    rig.bindings.unbind(PORT.id)

    assert rig.run(600) == ["unplugged unbound"]
    assert rig.events[0].port_id == PORT.id and rig.is_wired(PORT)
    rig.bind(PORT)
    assert rig.run() == ["plugged bound"]


def test_admin_state_cuts_and_restores(host, rig):
    rig.plug(PORT)

    rig.bind(dataclasses.replace(PORT, admin_state_up=False))
    assert rig.run(600) == ["unplugged admin"] and not host.link(PORT.device).up
    rig.bind(PORT)
    assert rig.run() == ["plugged admin"] and rig.is_wired(PORT)


@pytest.mark.parametrize("same_ifindex", [False, True])
def test_a_rebuilt_tap_gets_its_settings_again(host, rig, same_ifindex):
    port = make_port(1, mtu=1300)
    rig.plug(port)
    old, new = host.link(port.device), host.rebuild(port.device, same_ifindex)

    assert rig.run(600) == ["unplugged replugged", "plugged replugged"]
    assert [event.ifindex for event in rig.events] == [old.ifindex, new.ifindex]
    assert rig.is_wired(port)


@pytest.mark.parametrize(
    "harm",
    [
        lambda host: host.set(PORT.device, up=False),
        lambda host: host.attach(PORT.device, None),
        lambda host: host.attach(PORT.device, host.add("br0", "bridge").name),
        lambda host: host.set(BRIDGE, up=False),
        lambda host: (host.set(BRIDGE, up=False), host.set(BRIDGE, ifname="br0", up=True)),
    ],
    ids=["set down", "detached", "other bridge", "bridge down", "bridge renamed"],
)
def test_drift_is_held_and_then_put_right(host, rig, harm):
    rig.plug(PORT)
    harm(host)

    assert rig.run(0.09) == [] and rig.wiring.wired == []
    assert rig.run(0.02) == DRIFT and rig.is_wired(PORT)


def test_mtu_and_network_are_put_right_without_an_event(host, rig):
    port = make_port(1, mtu=1400)
    rig.plug(port)
    host.set(port.device, mtu=1000)
    assert rig.run(600) == [] and rig.is_wired(port)

    moved = make_port(1, mtu=1300, network_id="elsewhere")
    rig.bind(moved)
    assert rig.run(600) == [] and rig.is_wired(moved)


def test_a_bridge_that_is_deleted_under_its_ports_is_put_back(host, rig):
    rig.plug(PORT, VM)
    host.delete(BRIDGE)

    assert rig.run(0.2) == DRIFT * 2
    assert rig.is_wired(PORT) and rig.is_wired(VM)


def test_a_delete_seen_half_way_is_one_unplugged_and_no_repair(host, rig):
    rig.plug(PORT)
    host.set(PORT.device, up=False)
    host.attach(PORT.device, None)
    assert rig.run(0.05) == []
    host.delete(PORT.device)

    assert rig.run(600) == ["unplugged removed"] and rig.wiring.wired == []


def test_a_delete_that_outlasts_the_hold_is_still_one_unplugged(host, rig):
    rig.plug(PORT)
    host.set(PORT.device, up=False)
    rig.wiring.before_wire = lambda port: host.delete(port.device)

    assert rig.run(600) == ["unplugged removed"]


def test_a_tap_that_vanishes_during_its_wiring_is_no_error(host, rig, caplog):
    rig.wiring.before_wire = lambda port: port == PORT and host.delete(port.device)
    for port in (PORT, OTHER):
        rig.bind(port)
        host.add_tap(port.device)

    assert rig.run(600) == ["plugged added"] and rig.events[0].port_id == OTHER.id
    assert rig.wiring.wired == [PORT, OTHER] and not caplog.records


def test_the_hypervisor_attaches_its_own_tap(host, rig):
    rig.bind(VM)
    rig.run()
    assert host.link(BRIDGE).up
    tap = host.add_tap(VM.device)

    assert rig.run(GRACE - 0.1) == [] and host.link(VM.device) == tap
    host.attach(VM.device, BRIDGE)
    assert rig.run() == ["plugged added"] and rig.is_wired(VM)


def test_a_tap_that_stays_loose_is_attached_after_the_grace(host, rig):
    rig.plug(VM)
    host.rebuild(VM.device)

    assert rig.run(GRACE - 0.1) == ["unplugged replugged"]
    assert host.link(VM.device).master is None
    assert rig.run(0.2) == ["plugged replugged"] and rig.is_wired(VM)


def test_a_bridge_is_kept_ready_for_a_vm_that_has_no_tap_yet(host, rig):
    rig.bind(VM)
    rig.run()
    host.delete(BRIDGE)

    assert rig.run() == [] and host.link(BRIDGE).up


def test_the_hypervisor_sets_up_a_tap_that_is_admin_down(host, rig):
    port = vm_port(1, admin_state_up=False)
    rig.bind(port)
    rig.run()
    host.add_tap(port.device)
    host.attach(port.device, BRIDGE)
    rig.run()
    host.set(port.device, up=True)

    assert rig.run() == [] and not host.link(port.device).up


def test_a_failing_admin_down_port_is_still_kept_down(host, rig):
    port = make_port(1, admin_state_up=False, mtu=100_000)
    rig.bind(port)
    host.add_tap(port.device)
    rig.run(10)
    host.set(port.device, up=True)

    assert rig.run() == [] and not host.link(port.device).up


def test_two_parties_make_one_bridge(host, rig, mocker):
    create = rig.wiring._writer.create

    def lose_the_race(name, kind, **attrs):
        host.add(name, kind)
        create(name, kind, **attrs)

    racing = mocker.patch.object(rig.wiring._writer, "create", side_effect=lose_the_race)
    rig.plug(PORT)

    assert racing.called and rig.is_wired(PORT)


def test_a_link_with_the_bridges_name_is_not_touched(host, rig):
    impostor = host.add(BRIDGE, "veth")
    rig.bind(PORT)
    host.add_tap(PORT.device)

    assert rig.run(10) == [f"failed {BRIDGE} exists and is not a bridge"]
    assert host.link(BRIDGE) == impostor


def test_a_hundred_updates_make_one_pass_with_the_last_values(rig):
    rig.plug(PORT)
    for mtu in range(1301, 1401):
        rig.bind(make_port(1, mtu=mtu))
    rig.run()

    assert rig.wiring.wired == [make_port(1, mtu=1400)]


def test_survivors_of_lost_events_are_plugged_again(host, clock):
    with contextlib.closing(Rig(host, clock, receive_buffer=65536)) as rig:
        rig.plug(PORT)
        host.flood(host.add("br0", "bridge").name)

        assert rig.run(600) == ["plugged resync"]


def test_a_port_that_passes_to_another_server_is_plugged_for_it(rig):
    rig.plug(VM)
    rig.bind(dataclasses.replace(VM, device_id="another"))

    assert rig.run() == ["unplugged unbound", "plugged bound"]
    assert [event.server_id for event in rig.events] == [VM.device_id, "another"]


class TestRetries:
    BAD = make_port(9, mtu=100_000)
    FAILED = f"failed cannot set MTU 100000 on {BAD.device}: mtu greater than device maximum"

    @pytest.fixture
    def parked(self, host, rig):
        rig.plug(PORT)
        rig.bind(self.BAD)
        host.add_tap(self.BAD.device)
        assert rig.run(2.9) == [] and len(rig.wiring.wired) == 2
        assert rig.run(0.1) == [self.FAILED]
        rig.wiring.wired.clear()

    def test_a_failed_port_is_tried_once_a_cooldown_and_alone(self, rig, parked):
        assert rig.run(601) == []
        assert rig.wiring.wired == [self.BAD] * 10

    def test_a_new_incarnation_gets_all_attempts(self, host, rig, parked):
        host.rebuild(self.BAD.device)

        assert rig.run(4) == [self.FAILED] and len(rig.wiring.wired) == 3

    def test_new_settings_are_tried_at_once(self, rig, parked):
        rig.bind(make_port(9))

        assert rig.run() == ["plugged added"]

    def test_retry_now_is_one_attempt(self, rig, parked):
        rig.reconciler.retry_now()

        assert rig.run(59) == [] and rig.wiring.wired == [self.BAD]

    def test_other_changes_to_the_link_buy_no_attempt(self, host, rig, parked):
        host.set(self.BAD.device, mtu=1400)

        assert rig.run(1) == [] and rig.wiring.wired == []

    def test_failed_does_not_unplug(self, rig):
        rig.plug(make_port(9))
        rig.bind(self.BAD)

        assert rig.run(600) == [self.FAILED]
        assert rig.store.states[self.BAD.device].plugged

    def test_drift_that_cannot_be_repaired_stays_unplugged(self, host, rig):
        rig.plug(PORT)
        rig.wiring.before_wire = failing_for(PORT)
        host.set(PORT.device, up=False)
        assert rig.run(10) == ["unplugged drift", "failed no luck"]

        rig.wiring.before_wire = failing_for()
        assert rig.run(60) == ["plugged drift"]

    def test_a_failing_removal_is_retried_and_others_go_on(self, host, rig):
        rig.plug(PORT, OTHER)
        rig.wiring.before_unwire = failing_for(PORT)
        host.delete_all([PORT.device, OTHER.device])
        assert rig.run() == ["unplugged removed"] * 2

        rig.wiring.before_unwire = failing_for()
        assert rig.run(600) == [] and rig.wiring.unwired == [PORT, OTHER, PORT]

    def test_a_device_that_is_back_by_the_retry_of_its_removal_ends_plugged(self, host, rig):
        rig.plug(PORT)
        rig.wiring.before_unwire = failing_for(PORT)
        host.delete(PORT.device)
        rig.run()
        host.add_tap(PORT.device)

        assert rig.run(600) == ["plugged added"] and rig.wiring.unwired == [PORT]


def test_nothing_is_remembered_of_ports_that_left(host, rig):
    rig.plug(PORT, VM)
    rig.bindings.replace([])
    host.delete_all([PORT.device, VM.device])
    rig.run()

    assert not rig.store.states and rig.reconciler.next_timer() is None


def test_a_dying_admin_down_tap_is_not_repaired(host, rig):
    rig.plug(PORT)
    rig.bind(dataclasses.replace(PORT, admin_state_up=False))
    rig.run()
    host.attach(PORT.device, None)

    assert rig.run(0.05) == [] and host.link(PORT.device).master is None
    assert rig.run(0.1) == [] and host.link(PORT.device).master


def test_drift_is_reported_though_the_settings_change_during_the_hold(host, rig):
    rig.plug(PORT)
    host.attach(PORT.device, None)
    rig.run(0.03)
    rig.bind(make_port(1, mtu=1400))

    assert rig.run(1) == DRIFT


def test_a_new_tap_does_not_wait_behind_a_large_binding(host, rig):
    rig.bindings.replace(make_port(number) for number in range(1, 500))
    rig.reconciler.enqueue(rig.bindings.take_touched())
    host.add_tap(make_port(499).device)
    rig.reconciler.take(rig.devices.scan_changes())
    rig.reconciler.work_queue(0)

    assert [event.event for event in rig.store.commit()] == ["plugged"]


def test_time_to_plugged_counts_from_when_port_and_device_are_both_there(host, rig):
    rig.bind(VM)
    rig.run(100)
    host.add_tap(VM.device)
    rig.run(100)

    histogram = rig.reconciler.counters.report()["time_to_plugged"]
    assert (histogram["sum"], histogram["buckets"]["1.0"], histogram["buckets"]["5.0"]) == (5, 0, 1)
