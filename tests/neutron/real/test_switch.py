"""The ways to start our agent, to fall back on the stock one, and to signal it."""

import signal
import subprocess

import pytest

import scanner
from tests.neutron.stack import BIN, KINDS, NEEDS_LAUNCHER, PATIENCE, RELEASE

pytestmark = pytest.mark.timeout(600)

OURS, STOCK = "Daemon Started, on l2-scanner", "Daemon Started!"
NO_NETLINK = """
import sys

def deny(event, arguments):
    if event == "socket.bind" and sys._getframe(1).f_globals["__name__"].startswith("scanner."):
        raise PermissionError(13, "Permission denied")

sys.addaudithook(deny)
"""


@pytest.fixture
def stack(server):
    server.start_empty(KINDS[0])
    return server


WAYS = {
    "extension": {"extensions": ["l2_scanner"]},
    "launcher": {"launcher": True},
    "both": {"extensions": ["l2_scanner"], "launcher": True},
}


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("launcher" if NEEDS_LAUNCHER else "extension", marks=pytest.mark.each_release),
        pytest.param("both", marks=pytest.mark.newest_only),
    ],
)
def test_it_takes_over_once_reloads_on_sighup_and_ends_on_sigterm(stack, way):
    stack.start_agent(settings="[scanner]\nmax_atempts = 3\n", **WAYS[way])
    agent, vm = stack.processes["agent"], stack.booted()
    vm.rebuild(same_ifindex=True)

    assert vm.hears(2) == ["unplugged", "plugged"]
    (shown,) = stack.api("GET", "agents")["agents"]
    assert shown["configurations"]["scanner_version"] == scanner.__version__
    assert stack.log().count(OURS) == 1 and STOCK not in stack.log()
    assert stack.log().count('"max_atempts" in [scanner] is ignored') == 1
    assert " DEBUG " not in stack.log()

    with open(agent.args[-1], "a") as own_config:
        own_config.write("[DEFAULT]\ndebug = true\n")
    agent.send_signal(signal.SIGHUP)
    stack.until(lambda: "Option DEFAULT.debug changed" in stack.log())
    stack.barrier()
    assert " DEBUG " in stack.log() and "unplugged" not in vm.news()

    agent.send_signal(signal.SIGTERM)
    assert agent.wait(PATIENCE) == 0
    stack.stop("agent")


@pytest.mark.parametrize("kind", KINDS)
def test_a_launcher_logs_under_the_stock_name_and_ends_on_sigterm(stack, kind):
    stack.start_empty(kind)
    stack.start_agent("--log-dir", stack.folder, launcher=True)
    stack.barrier()
    agent = stack.processes["agent"]
    agent.send_signal(signal.SIGTERM)

    assert agent.wait(PATIENCE) == 0
    assert OURS in (stack.folder / f"neutron-{kind}-agent.log").read_text()
    stack.stop("agent")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.newest_only
def test_the_stock_loop_runs_if_we_cannot_and_misses_what_ours_reports(stack, kind, monkeypatch):
    stack.start_empty(kind)
    # A heartbeat empties the stock macvtap manager's map under a running pass, which resyncs.
    settings = "report_interval = 1800\n"
    (stack.folder / "sitecustomize.py").write_text(NO_NETLINK)
    with monkeypatch.context() as patches:
        patches.setenv("PYTHONPATH", str(stack.folder), prepend=":")
        stack.start_agent(extensions=["l2_scanner"], settings=settings)
    vm, heard = stack.booted(), []
    (why,) = (line for line in stack.log().splitlines() if "cannot take over" in line)
    assert "Permission denied" in why and STOCK in stack.log()
    assert "scanner_version" not in stack.heartbeat()

    for same_ifindex in (False, True):
        stack.barrier()
        vm.news()
        stack.signal("agent", signal.SIGSTOP)  # so that the rebuild falls inside one poll
        vm.rebuild(same_ifindex)
        stack.signal("agent", signal.SIGCONT)
        stack.barrier()
        stack.barrier()
        heard.append(vm.news())

    assert heard == ([["plugged"], []] if kind == "linuxbridge" else [[], []])


if RELEASE > 25:

    def test_the_missing_linuxbridge_agent_is_one_line():
        result = subprocess.run(
            [BIN / "l2-scanner-linuxbridge-agent"], capture_output=True, text=True
        )

        assert result.returncode == 1 and result.stderr.count("\n") == 1
        assert "has no linuxbridge agent" in result.stderr
