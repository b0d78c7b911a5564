"""The launchers against a real server, over a real RabbitMQ."""

import contextlib
import signal
import subprocess

import pytest

from tests.functional.conftest import NO_NAMESPACES
from tests.functional.host import Host, unmount
from tests.helpers import cannot_run
from tests.neutron.stack import BIN, HOST, MARIADB, PATIENCE, RABBITMQ, RELEASE, Stack

pytestmark = pytest.mark.timeout(400)

BOTH = ["unplugged", "plugged"]
# Neutron dropped the linuxbridge agent after 25.
KINDS = ["linuxbridge", "macvtap"] if RELEASE == 25 else ["macvtap"]


@pytest.fixture(scope="module")
def host():
    """Overrides the namespace for each test: the stack has one for all."""


@pytest.fixture(scope="module", params=KINDS)
def stack(request, tmp_path_factory):
    if NO_NAMESPACES or not (RABBITMQ.exists() and MARIADB.exists()):
        cannot_run(NO_NAMESPACES or "The real stack needs rabbitmq-server and mariadb-server.")
    folder = tmp_path_factory.mktemp(request.param)
    with (
        contextlib.closing(Host()) as host,
        contextlib.closing(Stack(host, folder, request.param)) as stack,
    ):
        stack.start()
        stack.start_agent()
        yield stack
    unmount("/sys")


def booted(stack, **fields):
    vm = stack.port(**fields)
    vm.boot()
    assert vm.hears(1) == ["plugged"]
    vm.becomes("ACTIVE")
    return vm


def barrier(stack):
    """Return once the agent has been through a whole pass that began after this call."""
    booted(stack)


def rules():
    return subprocess.check_output(["iptables-save"], text=True)


def test_boot_and_delete(stack):
    vm = booted(stack)
    assert vm.is_up()

    stack.host.delete(vm.name)
    assert vm.hears(1) == ["unplugged"]
    barrier(stack)
    assert vm.news() == [] and vm.status() == "DOWN"


@pytest.mark.parametrize("same_ifindex", [False, True])
def test_a_rebuild_reaches_nova_as_unplugged_then_plugged(stack, same_ifindex):
    vm = booted(stack)
    start = len(stack.log())
    vm.rebuild(same_ifindex)

    assert vm.hears(2) == BOTH
    barrier(stack)
    assert vm.news() == [] and vm.status() == "ACTIVE" and vm.is_up()
    assert "Remove device filter" not in stack.log()[start:]


def test_a_port_that_is_bound_here_while_its_device_is_there(stack):
    vm = stack.port(**{"binding:host_id": ""})
    vm.boot()
    barrier(stack)
    assert vm.status() == "DOWN"
    vm.update(**{"binding:host_id": HOST})

    assert vm.hears(1) == ["plugged"]
    vm.becomes("ACTIVE")


def test_an_admin_down_port_stays_down(stack):
    vm = stack.port(admin_state_up=False)
    vm.boot()
    barrier(stack)
    stack.until(lambda: not vm.is_up())
    stack.host.set(vm.name, up=True)  # libvirt, late

    stack.until(lambda: not vm.is_up())
    assert vm.news() == [] and vm.status() == "DOWN"
    vm.update(admin_state_up=True)
    assert vm.hears(1) == ["plugged"] and vm.is_up()


def test_a_security_group_change_is_applied(stack):
    group = stack.create("security_group", name="web")["id"]
    vm = booted(stack, security_groups=[group])
    rule = {"direction": "ingress", "protocol": "tcp", "port_range_min": 8443}
    stack.create("security_group_rule", security_group_id=group, port_range_max=8443, **rule)

    if stack.kind == "linuxbridge":  # macvtap has no firewall
        stack.until(lambda: "--dport 8443" in rules())
    barrier(stack)
    assert vm.news() == [] and vm.status() == "ACTIVE"


def test_a_port_that_always_fails_is_parked_and_the_others_are_left_alone(stack):
    healthy, bad = booted(stack), stack.port()
    if stack.kind == "linuxbridge":
        # No tap can take the network's MTU of 1500 if it sits on a smaller link.
        small = stack.host.add("small", "veth", mtu=1300).ifindex
        stack.host.add(bad.name, "macvtap", link=small)
    else:
        # A macvtap cannot go up while another link on its lower one holds its MAC.
        stack.host.add("squatter", "macvlan", link=stack.lower, address=bad.mac)
        stack.host.set("squatter", up=True)
        bad.boot()

    def heartbeat():
        return stack.agent()["configurations"]

    stack.until(lambda: heartbeat()["parked_devices"] == 1)
    barrier(stack)
    assert healthy.news() == bad.news() == [] and bad.status() != "ACTIVE"
    assert heartbeat()["scanner_events"] > 0 and heartbeat()["scanner_overflows"] == 0
    stack.host.delete(bad.name)
    stack.until(lambda: heartbeat()["parked_devices"] == 0)


def test_the_server_goes_away_and_comes_back(stack):
    old, new, start = booted(stack), stack.port(), len(stack.log())
    stack.stop("server")
    new.boot()
    stack.until(lambda: "Out of sync with the plugin" in stack.log()[start:])
    stack.start_server()

    assert new.hears(1) == ["plugged"]
    assert "plugged" in old.hears(1) and "unplugged" not in stack.nova.of(old.id)
    assert "(parked)" not in stack.log()[start:]
    new.becomes("ACTIVE")
    old.becomes("ACTIVE")


def test_sigterm_ends_it_and_its_log_file_has_the_stock_name(stack):
    stack.start_agent(True, "--log-dir", stack.folder)
    barrier(stack)
    agent = stack.processes["agent"]
    agent.send_signal(signal.SIGTERM)

    assert agent.wait(PATIENCE) == 0
    assert "on l2-scanner" in (stack.folder / f"neutron-{stack.kind}-agent.log").read_text()
    stack.stop("agent")


if RELEASE == 25:  # the stock agent of 29 hangs at its start with today's oslo.service

    def test_the_stock_agent_misses_what_ours_reports(stack):
        # A heartbeat empties the stock macvtap manager's map under a running pass, which resyncs.
        quiet = stack.folder / "one-heartbeat.conf"
        quiet.write_text("[agent]\nreport_interval = 1800\n")
        stack.start_agent(False, "--config-file", quiet)
        agent, vm, heard = stack.processes["agent"], booted(stack), []
        for same_ifindex in (False, True):
            barrier(stack)
            vm.news()
            agent.send_signal(signal.SIGSTOP)  # so that the rebuild falls inside one poll
            vm.rebuild(same_ifindex)
            agent.send_signal(signal.SIGCONT)
            barrier(stack)
            barrier(stack)
            heard.append(vm.news())

        assert heard == ([["plugged"], []] if stack.kind == "linuxbridge" else [[], []])

else:

    def test_the_missing_linuxbridge_agent_is_one_line():
        result = subprocess.run(
            [BIN / "l2-scanner-linuxbridge-agent"], capture_output=True, text=True
        )

        assert result.returncode == 1 and result.stderr.count("\n") == 1
        assert "has no linuxbridge agent" in result.stderr
