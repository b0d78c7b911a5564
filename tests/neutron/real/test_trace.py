"""`l2-scanner trace`, beside a real agent of each kind."""

import json
import signal
import subprocess

import pytest

from tests import packets
from tests.neutron.damage import status
from tests.neutron.flows import Flow, are_joined
from tests.neutron.real.conftest import only
from tests.neutron.stack import BIN

pytestmark = [pytest.mark.timeout(600), pytest.mark.newest_only]


def command(stack, *words):
    return [BIN / "l2-scanner", "trace", "--config-file", stack.config, *words]


def trace(stack, *words):
    return subprocess.run(command(stack, *words), capture_output=True, text=True)


def repairs_and_alarms(stack):
    (agent,) = json.loads(status(stack, "--json").stdout)["agents"]
    return agent["why"], agent["repairs"], agent["differences"], agent["notices"]


@only("linuxbridge")
def test_a_missing_rule_is_found_and_added_and_the_agent_minds_no_trace(stack):
    group = stack.add_group("icmp")
    vm, client = (stack.booted(security_groups=[group]) for _ in range(2))
    assert vm.guest and client.guest
    stack.until(lambda: are_joined(vm, client) and status(stack, "--check").returncode == 0)
    before, words = repairs_and_alarms(stack), command(stack, vm.address, "--seconds", "0")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as running:
        try:
            assert vm.id in running.stdout.readline()
            assert not Flow(client, vm).open()
            dropped = f":22: no ingress rule of the group {group[:8]} admits it"
            assert any(dropped in line for line in running.stdout)
            vm.guest.write(packets.arp("02:00:00:00:00:66", vm.address, client.address))
            assert any(f"the port has only {vm.mac}" in line for line in running.stdout)
            assert repairs_and_alarms(stack) == before

            stack.allow(group, "tcp", port_range_min=22, port_range_max=22)
            stack.until(lambda: Flow(client, vm).open(), every=1)
            admitted = 'admitted by "ingress IPv4 tcp 22 from anywhere"'
            assert any(admitted in line for line in running.stdout)
            second = trace(stack, vm.mac, "--json", "--seconds", "0.1")
        finally:
            running.send_signal(signal.SIGINT)
        assert "security group rule create --ingress --protocol tcp" in running.stdout.read()

    assert running.returncode == 0 and json.loads(second.stdout)["port_id"] == vm.id
    assert repairs_and_alarms(stack) == before


def test_the_port_must_be_one_and_macvtap_has_no_filters(stack):
    first = stack.booted()
    server = stack.api("GET", f"ports/{first.id}")["port"]["device_id"]
    unknown, one = trace(stack, "tapnone"), trace(stack, first.id, "--seconds", "0.1")

    assert unknown.returncode == 1 and "no tap on this host" in unknown.stderr
    assert one.returncode == 0
    assert ("no filters to trace" in one.stdout) == (stack.kind == "macvtap")
    if stack.kind == "linuxbridge":
        second = stack.booted(device_id=server)
        both = trace(stack, server)
        assert both.returncode == 1 and first.id in both.stderr and second.id in both.stderr
