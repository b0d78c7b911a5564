"""Faults of the host, none of which may leave the daemon broken."""

import contextlib
import fcntl
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from scanner import ScannerError
from scanner.agent import Agent, control
from tests.functional.processes import L2_SCANNER, run
from tests.helpers import PATIENCE, ROOT, make_port, until

PORT = make_port(1)


def test_a_ports_file_that_changes_while_no_descriptor_is_free_is_read_later(host, daemon):
    host.add_tap(PORT.device)
    daemon.bind(PORT)
    daemon.start()
    pid = daemon.command.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    daemon.bind(make_port(1, admin_state_up=False))
    until(lambda: daemon.command.logged("Too many open files"))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    until(lambda: not host.link(PORT.device).up)


def test_a_legal_ports_file_that_memory_cannot_hold_is_a_clear_error(daemon):
    daemon.ports_file.write_bytes(b"[" + b" " * (200 << 20) + b"]")
    result = run(
        *("check-config", "--config-file", daemon.config),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (250 << 20, 250 << 20)),
    )

    assert result.stderr == f"l2-scanner: {daemon.ports_file}: not enough memory to read it\n"
    daemon.ports_file.unlink()


def test_status_works_again_after_a_thread_could_not_start(tmp_path, mocker):
    with Agent(state_file=tmp_path / "db"):
        failing = mocker.patch.object(threading.Thread, "start", side_effect=RuntimeError)
        with pytest.raises(ScannerError):
            control.ask(tmp_path / "db", {"ask": "status"}, 0.1)
        mocker.stop(failing)

        assert control.ask(tmp_path / "db", {"ask": "status"}, PATIENCE)["running"]


def test_check_config_names_a_damaged_event_and_the_agent_goes_on(host, daemon):
    daemon.configure(ports_file=None)
    host.add_tap("tap0")
    daemon.start()
    daemon.stop()
    with contextlib.closing(sqlite3.connect(daemon.state_file)) as db, db:
        db.executescript("UPDATE journal SET event = '{'; UPDATE sinks SET seq = 0")

    result = daemon.run("check-config")
    assert result.returncode == 1 and "damaged: no sink can get event 1" in result.stderr
    daemon.start()
    host.add_tap("tap1")
    assert daemon.news()[-1] == ("tap1", "plugged", "added")
    assert "damaged" in daemon.status()["errors"][0]


def test_when_nobody_reads_stderr_status_says_so_and_sigterm_ends_it(host, daemon):
    daemon.configure(ports_file=None)
    command = [*L2_SCANNER, "agent", "--config-file", daemon.config]
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=ROOT) as agent:
        try:
            fcntl.fcntl(agent.stderr, 1031, 4096)  # F_SETPIPE_SZ
            until(daemon.is_up)
            for number in range(100):
                host.add_tap(f"tap{number}")

            assert (
                "the loop has been stuck" in until(lambda: daemon.status()["errors"], every=0.2)[0]
            )
            agent.terminate()
            assert agent.wait(PATIENCE) == 1
        finally:
            agent.kill()


def test_sigterm_behind_hundreds_of_sighups_ends_it(daemon):
    daemon.start()
    for _ in range(2000):
        daemon.signal(signal.SIGHUP)

    assert daemon.stop() == 0


def test_sigterm_during_its_imports_ends_it_as_process_one(daemon):
    # The signal is sent from inside, at the import of oslo.config.
    code = f"""
import os, signal, sys
from scanner.netlink import namespace
namespace.libc("unshare", 0x20000000)  # CLONE_NEWPID
if pid := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
namespace.libc("prctl", 1, signal.SIGKILL)  # end with the parent
sys.addaudithook(lambda what, args: args[:1] == ("oslo_config",) and os.kill(1, signal.SIGTERM))
assert os.getpid() == 1
from scanner.cli.main import main
sys.exit(main(["agent", "--config-file", "{daemon.config}"]))
"""
    result = run(code, program=[sys.executable, "-c"], timeout=PATIENCE)

    assert result.returncode == 0 and "Stopped" in result.stderr


@pytest.mark.parametrize(
    "settings",
    [
        "[DEFAULT]\nlog_config_append = /nowhere/logging.conf",
        "[DEFAULT]\ndefault_log_levels = amqp=LOUD",
        "[DEFAULT]\nuse_syslog = true\nsyslog_log_facility = LOG_NOWHERE",
        "[DEFAULT]\nuse_journal = true",
        "[DEFAULT]\npublish_errors = true",
        "[DEFAULT]\nlog_dir = {folder}\nlog_file = agent.log\nlog_rotation_type = size",
        "metrics_port = {taken}",
        "metrics_port = 9999\nmetrics_host = 192.0.2.1",
    ],
)
def test_the_agent_starts_on_just_what_check_config_passes(daemon, spawn, tmp_path, settings):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon.configure(settings.format(folder=tmp_path, taken=taken.getsockname()[1]))
        check = daemon.run("check-config")
        assert "Traceback" not in check.stderr and not Path(tmp_path, "agent.log").exists()
        agent = spawn("agent", "--config-file", daemon.config)

        def outcome():
            if agent.process.poll() is not None:
                return "refused"
            with contextlib.suppress(ScannerError):
                control.ask(daemon.state_file, {"ask": "position", "timeout": 1}, PATIENCE)
                return daemon.status()["sinks"] and "started"

        assert until(outcome, every=0.05) == ("refused" if check.returncode else "started")


def test_check_config_passes_while_the_agent_holds_its_metrics_port(daemon):
    daemon.configure(metrics_port=9999)
    daemon.start()

    assert daemon.run("check-config").returncode == 0
