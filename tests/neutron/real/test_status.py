"""`l2-scanner status`, beside a real agent of each kind."""

import contextlib
import json
import os
import re
import signal
import socket
import stat
import subprocess

import pytest

from tests.neutron import damage
from tests.neutron.damage import named, status
from tests.neutron.flows import Flow, are_joined
from tests.neutron.real.conftest import OURS, only, slow_policy
from tests.neutron.stack import BIN, HOST, KINDS, RELEASE, sql

pytestmark = pytest.mark.timeout(600)
AGREES = r"(?s).*on the server: +ACTIVE.*"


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
    server = stack.api("GET", f"ports/{vm.id}")["port"]["device_id"]
    for word in (vm.id, vm.id[:6].upper(), vm.name, vm.address, vm.mac.upper(), server):
        shown = stack.until(lambda word=word: re.match(AGREES, status(stack, word).stdout))[0]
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


def says(stack, words, *ports):
    """Wait for it, since a starved agent answers with its last look."""
    return stack.until(lambda: words in status(stack, "--check", *ports).stdout, 60)


def is_sound(stack, *ports):
    return status(stack, "--check", "--wait", "60", *ports).stdout == "sound\n"


def test_check_config_takes_the_running_agents_files(stack):
    flags = [str(word) for word in stack.processes["agent"].args[-4:]]
    result = subprocess.run([BIN / "l2-scanner", "check-config", *flags], capture_output=True)

    assert result.returncode == 0, result.stdout
    assert re.search(rf"neutron: +{RELEASE}\S+, its {stack.kind} agent", result.stdout.decode())


FORWARD = "add chain inet fw forward { type filter hook forward priority 0; policy drop; }"
FAULTS = [
    ("has MTU 1300, so", "ip link set {tap} mtu 1300", "ip link set {tap} mtu 1450"),
    ("is disabled", "bridge link set dev {tap} state 0", "bridge link set dev {tap} state 3"),
    ("a pfifo qdisc", "tc qdisc add dev {tap} root pfifo limit 0", "tc qdisc del dev {tap} root"),
    ("of ebtables drops", "ebtables -A FORWARD -o {tap} -j DROP", "ebtables -F FORWARD"),
    ("inet fw drops", "nft 'add table inet fw; {forward}'", "nft delete table inet fw"),
    (
        "drops the tunnels'",
        "iptables -A INPUT -p udp --dport 8472 -j REJECT",
        "iptables -D INPUT -p udp --dport 8472 -j REJECT",
    ),
]


@only("linuxbridge")
@pytest.mark.newest_only
def test_each_fault_on_a_frames_path_is_named_until_it_is_mended(stack):
    network = stack.add_network(network_type="vxlan", segmentation_id=3201)
    one = stack.booted(network_id=network, security_groups=[])
    # If both would drop a packet, it counts for the one whose chain happens to come first.
    other = stack.booted(network_id=network, security_groups=[stack.add_group("tcp")])
    says(stack, "its tap has no carrier", one.id)
    assert is_sound(stack)
    stack.until(lambda: are_joined(one, other))
    assert is_sound(stack, one.id, other.id)
    assert not Flow(one, other).open()
    stack.until(lambda: "1 packet: no egress rule admits" in status(stack, one.id).stdout)

    for words, harm, cure in FAULTS:
        stack.run("sh", "-c", harm.format(tap=one.name, forward=FORWARD))
        try:
            stack.until(lambda words=words: words in status(stack, one.id).stdout, 60)
            assert status(stack, "--check").returncode == 1
        finally:
            stack.run("sh", "-c", cure.format(tap=one.name))
        assert is_sound(stack)
    stack.host.delete_all([one.name, other.name])


@only("macvtap")
def test_a_macvtap_on_another_nic_is_named(stack):
    vm = stack.port()
    wrong = stack.host.add("wrong", "veth")
    stack.host.add(vm.name, "macvtap", link=wrong.ifindex, address=vm.mac)
    vm.becomes("ACTIVE")

    says(stack, f"{vm.name} is on wrong, and its network is on lower")
    stack.host.delete("wrong")


@only("linuxbridge")
def test_an_address_group_is_named_on_the_release_that_ignores_it(stack):
    group, office = stack.add_group(), stack.create("address_group", addresses=["192.0.2.0/24"])
    stack.allow(group, "tcp", remote_address_group_id=office["id"])
    stranger, vm = stack.booted(port_security_enabled=False), stack.booted(security_groups=[group])
    stack.until(lambda: are_joined(stranger, vm))

    assert Flow(stranger, vm).open() == (RELEASE == 20)
    assert says(stack, "admits anyone") if RELEASE == 20 else is_sound(stack)
    stack.host.delete_all([stranger.name, vm.name])


@pytest.mark.newest_only
def test_a_ports_view_says_what_the_server_has(stack, vm):
    blocked, failed = stack.port(), stack.port(**{"binding:host_id": "nowhere"})
    block = "SELECT standard_attr_id, 'DHCP' FROM neutron.ports WHERE id = %s"
    sql(f"INSERT INTO neutron.provisioningblocks (standard_attr_id, entity) {block}", blocked.id)
    why_failed = f"its binding to nowhere has failed, and this agent's host is {HOST}"
    says(stack, why_failed, failed.id)
    for each in (blocked, failed):
        each.boot()
        each.run_guest()
    says(stack, "the server has it as BUILD", blocked.id)
    says(stack, f"{failed.name}: {why_failed}", failed.name)

    stack.api("DELETE", f"ports/{blocked.id}")
    says(stack, "the server has deleted its port", blocked.id)
    assert is_sound(stack)
    blocked.unplug()
    failed.unplug()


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
        dead = status(stack, "--alive")

    assert hung.returncode == 1 and "gave no answer" in hung.stdout
    assert stopped.returncode == 1 and "is stopped" in stopped.stdout
    assert metrics.returncode == 0 and metrics.stdout.endswith("l2_scanner_up 0\n")
    assert dead.returncode == 1 and dead.stdout.startswith("not alive: ")
    assert status(stack, "--check", "--wait", "180").stdout == "sound\n"
    assert status(stack, "--alive").stdout == "alive\n"


@pytest.mark.newest_only
def test_it_answers_while_the_server_does_not(stack, vm):
    late = stack.port()
    with stack.hanging_call(late, "ml2_port_bindings"):
        stack.until(lambda: "s for the server to" in named(stack).get(late.name, ""), every=0.5)
        stack.signal("server", signal.SIGSTOP)
        try:
            stack.until(lambda: "has not answered" in status(stack, "--check").stdout, every=0.5)
            assert status(stack, "--check", vm.id).returncode == 0
            assert "not known: the server gave no answer in 2 s" in status(stack, vm.id).stdout
            assert status(stack, "--alive").returncode == 0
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
