import threading

import pytest

from scanner.agent import Port
from scanner.notify import PortFailedError, Waiter, WaitTimeoutError, split_vifs
from tests.helpers import PATIENCE, SERVER, make_event


@pytest.fixture
def waiter():
    waiter = Waiter()
    yield waiter
    assert not waiter.waiting


def test_an_event_during_the_action_is_not_missed(waiter):
    with waiter.expect(["tap0", SERVER.upper()], timeout=0) as events:
        waiter.notify(make_event("plugged", "tap0"))
        waiter.notify(make_event("plugged", "tap1", port_id=SERVER))

    assert [event.device for event in events] == ["tap0", "tap1"]


def test_an_event_from_another_thread_releases_every_waiter(waiter):
    with waiter.expect("tap0", timeout=PATIENCE) as outer, waiter.expect("tap0") as inner:
        threading.Thread(target=waiter.notify, args=[make_event("plugged")]).start()

    assert len(outer) == 1 and outer == inner


def test_a_timeout_names_what_is_missing_and_earlier_events_do_not_count(waiter):
    waiter.notify(make_event("plugged", "tap0"))

    with pytest.raises(WaitTimeoutError) as caught, waiter.expect(["tap0", "tap1"], timeout=0):
        waiter.notify(make_event("plugged", "tap1"))

    assert caught.value.missing == {"tap0": "plugged"} and "tap0" in str(caught.value)


def test_events_count_only_in_order(waiter):
    waiter.notify(make_event("plugged"))

    both = waiter.expect("tap0", ["unplugged", "plugged"], timeout=0)
    with pytest.raises(WaitTimeoutError, match="no plugged event for tap0"), both:
        waiter.notify(make_event("plugged"))
        waiter.notify(make_event("unplugged"))


def test_the_unplug_of_a_stopped_vm_is_waived(waiter):
    with waiter.expect("tap0", "unplugged") as none:
        pass
    with waiter.expect("tap0", ["unplugged", "plugged"], timeout=0) as one:
        waiter.notify(make_event("plugged"))

    assert none == [] and len(one) == 1


def test_failed_ends_the_wait_for_all_ports(waiter):
    with pytest.raises(PortFailedError, match="tap1 failed: boom"), waiter.expect(["tap0", "tap1"]):
        waiter.notify(make_event("failed", "tap1", reason="boom"))


def test_an_exception_in_the_action_passes_through(waiter):
    with pytest.raises(KeyError), waiter.expect("tap0"):
        assert waiter.waiting == {"tap0"}
        raise KeyError


def test_an_unknown_event_is_refused_before_the_action(waiter):
    with pytest.raises(ValueError, match="pluged"), waiter.expect("tap0", "pluged"):
        pytest.fail("the action ran")


@pytest.mark.parametrize(("same_host", "bind_time"), [(False, ["hybrid", "pf"]), (True, ["pf"])])
def test_vifs_are_split_by_when_their_event_comes(same_host, bind_time):
    vifs = [
        {"id": "hybrid", "type": "ovs", "details": {"ovs_hybrid_plug": True}},
        {"id": "ovs", "type": "ovs", "details": {"ovs_hybrid_plug": False}},
        {"id": "pf", "type": "hostdev_physical", "vnic_type": "direct-physical", "details": None},
        {"id": "bridge", "type": "bridge", "vnic_type": "normal"},
    ]

    plug_time = [vif["id"] for vif in vifs if vif["id"] not in bind_time]
    assert split_vifs(vifs, same_host) == (bind_time, plug_time)


@pytest.mark.parametrize("same_host", [False, True])
def test_of_all_vnic_types_two_get_their_event_at_binding(same_host):
    types = "normal direct macvtap direct-physical baremetal virtio-forwarder vdpa smart-nic"
    types += " accelerator-direct accelerator-direct-physical remote-managed"
    vifs = [{"id": name, "vnic_type": name} for name in types.split()]

    assert split_vifs(vifs, same_host).bind_time == ["direct-physical", "remote-managed"]


@pytest.mark.parametrize("port_id", [SERVER, SERVER.replace("-", "")])
def test_an_id_in_upper_case_names_the_same_port(port_id):
    waiter = Waiter()
    with waiter.expect(port_id.upper(), timeout=0) as events:
        waiter.notify(make_event("plugged", port_id=Port(port_id.upper(), "net").id))

    assert len(events) == 1
