"""Failing ports and outages, with a real server over a real RabbitMQ."""

import contextlib
import re
import shutil

import pytest

from tests.neutron.real.conftest import only
from tests.neutron.stack import sql

pytestmark = [pytest.mark.timeout(600), pytest.mark.newest_only]


@contextlib.contextmanager
def refused_writes(vms=None):
    """Make the database refuse each change to the ports of `vms`, or to all ports."""
    these = "TRUE" if vms is None else " OR ".join(f"OLD.id = '{vm.id}'" for vm in vms)
    sql(
        "CREATE TRIGGER neutron.refuse BEFORE UPDATE ON neutron.ports FOR EACH ROW "
        f"IF {these} THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'no writes'; END IF"
    )
    try:
        yield
    finally:
        sql("DROP TRIGGER neutron.refuse")


def test_a_port_that_always_fails_is_parked_and_the_others_are_left_alone(stack):
    healthy, bad = stack.booted(), stack.port()
    if stack.kind == "linuxbridge":
        # No tap can take the network's MTU of 1500 if it sits on a smaller link.
        small = stack.host.add("small", "veth", mtu=1300).ifindex
        stack.host.add(bad.name, "macvtap", link=small)
    else:
        # A macvtap cannot go up while another link on its lower one holds its MAC.
        stack.host.add("squatter", "macvlan", link=stack.lower, address=bad.mac)
        stack.host.set("squatter", up=True)
        bad.boot()

    stack.until(lambda: stack.heartbeat()["parked_devices"] == 1)
    stack.barrier()
    assert healthy.news() == bad.news() == [] and bad.status() != "ACTIVE"
    assert list(stack.heartbeat()["scanner_parked"]) == [bad.device]
    assert stack.heartbeat()["scanner_events"] > 0 and stack.heartbeat()["scanner_overflows"] == 0
    stack.host.delete(bad.name)
    stack.until(lambda: stack.heartbeat()["parked_devices"] == 0)


def test_the_server_goes_away_and_comes_back(stack):
    old, new, start = stack.booted(), stack.port(), len(stack.log())
    stack.stop("server")
    new.boot()
    stack.until(lambda: "Out of sync with the plugin" in stack.log()[start:])
    stack.start_server()

    assert new.hears(1) == ["plugged"]
    assert "plugged" in old.hears(1) and "unplugged" not in stack.nova.of(old.id)
    assert "(parked)" not in stack.log()[start:]
    new.becomes("ACTIVE")
    old.becomes("ACTIVE")


def test_ports_that_the_server_refuses_hold_up_nobody(stack):
    leaving, disabled = stack.booted(), stack.booted()
    bad = [stack.port() for _ in range(5)]
    with refused_writes(bad):
        for vm in bad:
            vm.boot()
        stack.until(lambda: stack.heartbeat()["parked_devices"] == len(bad))
        stack.barrier()
        stack.host.delete(leaving.name)
        disabled.update(admin_state_up=False)

        assert leaving.hears(1) == ["unplugged"]
        stack.until(lambda: not disabled.is_up())
        assert set(stack.heartbeat()["scanner_parked"]) == {vm.device for vm in bad}
    for vm in bad:
        vm.becomes("ACTIVE")


def test_no_port_waits_out_a_cooldown_after_the_database_could_only_be_read(stack):
    vms, start = [stack.port() for _ in range(2)], len(stack.log())
    with refused_writes():
        for vm in vms:
            vm.boot()
        stack.until(lambda: set(stack.heartbeat()["scanner_parked"]) == {vm.device for vm in vms})

    for vm in vms:
        vm.becomes("ACTIVE")
    waits = re.findall(r"next in (\S+) s \(parked\)", stack.log()[start:])
    assert waits and all(float(seconds) <= 5 for seconds in waits)


@only("linuxbridge")
def test_a_port_whose_vni_is_taken_is_parked_until_it_is_free(stack):
    stack.run("ip", "link", "add", "squatter", "type", "vxlan", "id", "77", "dstport", "8472")
    vm = stack.port(network_id=stack.add_network(network_type="vxlan", segmentation_id=77))
    vm.boot()

    cause = stack.until(lambda: stack.heartbeat()["scanner_parked"].get(vm.name))
    assert "plug_interface returned False" in cause and vm.status() == "DOWN"
    stack.host.delete("squatter")
    vm.update(allowed_address_pairs=[{"ip_address": "10.9.9.9"}])
    assert vm.hears(1) == ["plugged"]


@only("linuxbridge")
def test_a_hung_ebtables_shows_in_the_heartbeat_and_the_log(stack):
    hanging, vm = stack.folder / "bin/ebtables", stack.port()
    hanging.parent.mkdir()
    real = shutil.which("ebtables")
    hanging.write_text(f'#!/bin/sh\nwhile [ -e "$0" ]; do sleep 0.2; done\nexec {real} "$@"\n')
    hanging.chmod(0o755)
    try:
        assert stack.heartbeat()["scanner_stuck"] is False
        vm.boot()

        stuck = stack.until(lambda: stack.heartbeat()["scanner_stuck"], every=1)
        # An earlier test's tap may be losing its rules.
        assert f"step PROTECT for [{vm.name}]" in stuck or re.search("UNFILTER|for damage", stuck)
        assert re.search("WARNING .* has been stuck for 3", stack.log())
    finally:
        hanging.unlink()
    assert vm.hears(1) == ["plugged"]
    stack.until(lambda: stack.heartbeat()["scanner_stuck"] is False)
