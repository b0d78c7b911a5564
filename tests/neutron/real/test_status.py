"""`l2-scanner status`, beside a real agent of each kind."""

import contextlib
import json
import os
import re
import signal
import socket
import stat

import pytest

from tests.neutron import damage
from tests.neutron.damage import named, status
from tests.neutron.real.conftest import OURS, only, slow_policy
from tests.neutron.stack import KINDS

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def vm(stack):
    vm = stack.booted()
    vm.run_guest()
    stack.until(lambda: status(stack, "--check").stdout == "sound\n")
    yield vm
    vm.unplug()


def the_socket(stack):
    (path,) = stack.folder.glob("*.sock")
    return path


def test_a_sound_host_and_a_port_that_a_person_has_set_down(stack, vm):
    host, metrics = status(stack), status(stack, "--prometheus").stdout
    assert host.returncode == 0 and re.search(r"ports: +1 active", host.stdout)
    assert re.search(r'^l2_scanner_ports\{.*state="active"\} 1$', metrics, re.M)
    assert re.search(r"^l2_scanner_time_to_active_seconds_count\{.*\} [1-9]", metrics, re.M)
    assert stat.S_IMODE(the_socket(stack).stat().st_mode) == 0o600
    for word in (vm.id, vm.id[:6].upper(), vm.name):
        shown = status(stack, word).stdout
        assert vm.id in shown and re.search(rf"^tap +{vm.name} +up +1500", shown, re.M)

    stack.host.set(vm.name, up=False)
    assert list(named(stack)) == [vm.name]
    for words in ([], [vm.id]):
        check = status(stack, "--check", *words)
        assert check.returncode == 1 and f"ip link set {vm.name} up" in check.stdout
    stack.until(lambda: f"{vm.name} is down" in str(stack.heartbeat()["scanner_damage"]))
    stack.host.set(vm.name, up=True)
    assert status(stack, "--check", vm.id).returncode == 0
    assert "no tap on this host" in status(stack, "--check", "tapnone").stdout


def test_clients_that_hang_or_send_rubbish_hold_up_nobody(stack, vm):
    with contextlib.ExitStack() as clients:
        for rubbish in [b"", b"\xff" * 9000, b"[]\n", b'{"ask": "status", "ports": 5}\n'] * 15:
            client = clients.enter_context(socket.socket(socket.AF_UNIX))
            folder = os.open(stack.folder, os.O_PATH)
            clients.callback(os.close, folder)
            client.connect(f"/proc/self/fd/{folder}/{the_socket(stack).name}")
            with contextlib.suppress(OSError):
                client.sendall(rubbish)

        stack.barrier().unplug()
        assert status(stack, "--check", vm.id).returncode == 0


def test_an_agent_that_hangs_or_is_stopped_is_not_sound(stack, vm):
    with damage.paused(stack):
        hung = status(stack, "--check", vm.id)
    with stack.agent_stopped():
        stopped, metrics = status(stack, "--check"), status(stack, "--prometheus")

    assert hung.returncode == 1 and "gave no answer" in hung.stdout
    assert stopped.returncode == 1 and "is stopped" in stopped.stdout
    assert metrics.returncode == 0 and metrics.stdout.endswith("l2_scanner_up 0\n")
    stack.until(lambda: status(stack, "--check").returncode == 0, every=0.5)


@pytest.mark.newest_only
def test_it_answers_while_the_server_does_not(stack, vm):
    late = stack.port()
    with stack.hanging_call(late, "ml2_port_bindings"):
        stack.until(lambda: "s for the server to" in named(stack).get(late.name, ""), every=0.5)
        stack.signal("server", signal.SIGSTOP)
        try:
            stack.until(lambda: "has not answered" in status(stack, "--check").stdout, every=0.5)
            assert status(stack, "--check", vm.id).returncode == 0
        finally:
            stack.signal("server", signal.SIGCONT)
    late.becomes("ACTIVE")
    late.unplug()


@only("linuxbridge")
@pytest.mark.newest_only
def test_sighup_turns_repair_off_and_on_and_status_is_true_either_way(stack, vm):
    limited = stack.booted(qos_policy_id=slow_policy(stack))
    stack.until(lambda: "ingress 1000 kbit/s" in status(stack, limited.id).stdout)
    damage.set_repair(stack, False)
    damage.delete_the_limits(stack)
    stack.run("ebtables", "-t", "nat", "-F", f"neutronMAC-{vm.name}")
    stack.barrier().unplug()
    stack.until(lambda: named(stack).keys() == {vm.name, limited.name})
    assert all("repair is off" in why for why in named(stack).values())

    damage.set_repair(stack, True)
    stack.until(lambda: not named(stack))
    assert status(stack).stdout.count("repaired:") >= 2
    limited.unplug()


@only("linuxbridge")
@pytest.mark.newest_only
def test_two_agents_on_one_host_answer_and_one_without_a_socket_runs_on(stack, vm):
    def agents():
        return sorted(
            each["agent"] for each in json.loads(status(stack, "--json").stdout)["agents"]
        )

    stack.kind = "macvtap"
    command, stack.kind = stack.agent_command(extensions=OURS), "linuxbridge"
    stack.spawn("second", *command)
    stack.until(lambda: agents() == [f"neutron-{kind}-agent" for kind in KINDS])
    stack.stop("second")
    assert "is stopped" in status(stack, "--check").stdout

    stack.start_agent(extensions=OURS, settings="[DEFAULT]\nstate_path = /proc/none\n")
    stack.barrier()
    assert stack.log().count("cannot reach this agent") == 1
