"""`agent`, `status` and `wait`, each in a process of its own."""

import contextlib
import http.client
import json
import os
import random
import signal
import socket
import sqlite3
import sys
from pathlib import Path

import pytest

from scanner import DeviceScanner, ScannerError
from scanner.agent import control
from tests.fake_nova import FakeNova, nova_section
from tests.functional.host import Host, mount, unmount
from tests.helpers import BRIDGE, PATIENCE, make_port, until, vm_port

A, B, C, D = (make_port(number) for number in range(1, 5))


@pytest.fixture
def running(host, daemon):
    """The daemon, with A and B plugged."""
    daemon.bind(A, B)
    for port in (A, B):
        host.add_tap(port.device)
    daemon.start()
    assert daemon.news() == [(A.device, "plugged", "present"), (B.device, "plugged", "present")]
    return daemon


def replug(port):
    return [(port.device, "unplugged", "replugged"), (port.device, "plugged", "replugged")]


def in_child(code):
    return [
        sys.executable,
        "-c",
        f"from scanner.cli.demo.links import LinkMaker; maker = LinkMaker(); {code}",
    ]


def test_events_go_to_stdout_and_logs_do_not(host, daemon):
    daemon.configure(events_file=None, ports_file=None)
    tap = host.add_tap("tap0")
    daemon.start()

    assert daemon.stop() == 0 and daemon.command.logged("tap0 plugged (present)")
    (event,) = map(json.loads, daemon.command.out)
    assert list(event) == ["seq", "time", "event", "device", "ifindex", "port_id", "reason"]
    assert (event["seq"], event["ifindex"], event["port_id"]) == (1, tap.ifindex, None)
    assert host.link("tap0") == tap


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_with_nothing_changed_is_silent_and_writes_to_no_link(running, how):
    with DeviceScanner(None) as everything:
        before = everything.scan_devices()
        assert running.stop(how) == (0 if how == signal.SIGTERM else -how)
        running.start()

        assert running.news() == []
        assert not everything.wait(0) and everything.scan_devices().links == before.links


def test_what_happened_while_it_was_stopped_is_reported_at_the_next_start(host, running):
    running.bind(A, B, C, D)
    host.add_tap(D.device)
    running.news()
    running.stop(signal.SIGKILL)
    host.delete(A.device)
    host.rebuild(B.device)
    host.add_tap(C.device)
    running.start()

    assert running.news() == [
        (A.device, "unplugged", "removed"),
        *replug(B),
        (C.device, "plugged", "added"),
    ]
    assert [event["seq"] for event in running.events()] == list(range(1, 8))


def test_a_tap_rebuilt_on_its_old_ifindex_while_it_was_stopped_shows_as_drift(host, running):
    running.stop()
    host.rebuild(A.device, same_ifindex=True)
    running.start()

    until(lambda: len(running.events()) == 4)
    assert running.news() == [(A.device, "unplugged", "drift"), (A.device, "plugged", "drift")]


def test_in_a_new_namespace_every_port_is_a_new_incarnation(host, running):
    running.stop()
    ifindex = host.link(A.device).ifindex
    with contextlib.closing(Host()) as rebooted:
        rebooted.add_tap(A.device, ifindex)
        running.start()

        assert running.news() == [*replug(A), (B.device, "unplugged", "removed")]


def test_kill_9_in_the_middle_of_bursts_loses_nothing(host, daemon):
    ports, chance = [make_port(number) for number in range(60)], random.Random(1)
    daemon.bind(*ports)
    for _ in range(5):
        daemon.start()
        victims = chance.sample(ports, 40)
        if doomed := [port.device for port in victims if host.writer.find(port.device)]:
            host.delete_all(doomed)
        moment = chance.randrange(30)
        for number, port in enumerate(victims[:30]):
            host.add_tap(port.device)
            if number == moment:
                daemon.stop(signal.SIGKILL)
    daemon.start()
    daemon.settle()

    events, plugged = {}, {}
    for event in daemon.events():
        assert events.setdefault(event["seq"], event) == event
    assert list(events) == list(range(1, len(events) + 1))
    for event in events.values():
        if event["event"] == "plugged":
            assert event["device"] not in plugged
            plugged[event["device"]] = event["ifindex"]
        else:
            assert plugged.pop(event["device"]) == event["ifindex"]
    assert plugged == host.kernel()


def test_a_failed_port_is_not_reported_again_after_a_restart(host, daemon):
    daemon.configure(max_attempts=1)
    daemon.bind(make_port(1, mtu=100_000))
    host.add_tap(A.device)
    for expected in (["failed"], []):
        daemon.start()
        assert [event for _, event, _ in daemon.news()] == expected
        daemon.stop()


def test_a_second_agent_is_refused(running):
    result = running.run("agent")

    assert result.returncode == 1 and "another agent is running" in result.stderr
    assert running.is_up()


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_state_file_that_is_deleted_under_the_agent_is_missed(host, running, suffix):
    assert running.status()["errors"] == []
    Path(f"{running.state_file}{suffix}").unlink()
    host.rebuild(A.device)

    until(lambda: running.command.logged(f"state.db{suffix} was deleted or replaced"))
    assert "restart the agent" in running.status()["errors"][0]


@pytest.mark.parametrize("suffix", [".sock", ".lock", "-shm", "-wal"])
def test_status_and_a_restart_are_right_after_a_file_beside_the_state_is_deleted(
    host, running, suffix
):
    Path(f"{running.state_file}{suffix}").unlink()
    assert running.status()["running"]
    host.delete(A.device)
    assert running.news() == [(A.device, "unplugged", "removed")]

    running.stop()
    running.start()
    assert running.news() == [] and running.status()["seq"] == 3


def test_an_agent_whose_folder_is_deleted_answers_again_and_keeps_a_second_one_out(running):
    running.state_file.parent.rename(running.config.parent / "trash")
    until(running.is_up)

    assert "restart the agent" in running.run("status").stdout
    assert "another agent is running" in running.run("agent").stderr


def test_status_does_not_deny_an_agent_that_cannot_make_its_socket_again(running):
    running.signal(signal.SIGSTOP)
    os.waitpid(running.command.process.pid, os.WUNTRACED)
    Path(f"{running.state_file}.sock").unlink()

    with pytest.raises(ScannerError, match=r"an agent holds state file .* but does not answer"):
        control.ask(running.state_file, {"ask": "status"}, 0.1)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_newer_state_file_is_named_and_left_intact(running, how):
    running.stop(how)
    with contextlib.closing(sqlite3.connect(running.state_file)) as db:
        db.execute("PRAGMA user_version = 2")
    before = running.state_file.read_bytes()
    result = running.run("agent")

    assert (
        result.returncode == 1 and f"{running.state_file} has the newer format 2" in result.stderr
    )
    assert running.state_file.read_bytes() == before


@pytest.mark.parametrize("restart", [False, True])
def test_with_the_disk_full_it_goes_on_wiring_and_catches_up(host, daemon, restart):
    disk = daemon.state_file.parent
    disk.mkdir()
    mount("none", disk, "tmpfs", options="size=1m")
    daemon.events_file = disk / "events.jsonl"
    daemon.configure()
    ports = [make_port(number) for number in range(100)]
    daemon.bind(*ports)
    daemon.start()
    if restart:
        daemon.stop()
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))
    if restart:
        daemon.start()
    for port in ports:
        host.add_tap(port.device)
        until(lambda port=port: host.link(port.device).up)

    until(lambda: "cannot write state file" in daemon.run("status").stdout)
    assert daemon.command.logged("Wiring goes on")
    (disk / "filler").unlink()
    until(lambda: len(daemon.events()) >= 100)
    assert [event["seq"] for event in daemon.events()] == list(range(1, 101))
    assert daemon.status()["errors"] == []
    unmount(disk)


@pytest.mark.parametrize("text", [None, "", '{"ports": [{"id": "0000', '[{"id": "x"}]'])
def test_a_bad_ports_file_unplugs_nothing_at_start_up_either(host, running, text):
    running.ports_file.unlink()
    if text is not None:
        running.ports_file.write_text(text)
    assert running.news() == []
    running.stop()
    host.rebuild(A.device)
    running.start()

    assert running.news() == replug(A)
    (error,) = running.status()["errors"]
    assert str(running.ports_file) in error and "keeping the 2 ports read before" in error
    running.bind(A)
    assert running.news() == [(B.device, "unplugged", "unbound")]
    assert running.status()["errors"] == []


def test_the_events_file_survives_rotation(host, running):
    running.events_file.rename(running.events_file.with_suffix(".1"))
    host.delete(A.device)

    assert running.news() == [(A.device, "unplugged", "removed")]


def test_sighup_applies_new_settings(host, running):
    running.events_file = running.events_file.with_name("moved.jsonl")
    running.configure(max_attempts=1, prefixes="tap, veth")
    running.reload()
    running.bind(make_port(1, mtu=100_000), B)

    assert [event for _, event, _ in running.news()] == ["failed"]
    assert running.status()["errors"] == ["a change of prefixes needs a restart"]


def test_sighup_keeps_the_old_settings_if_the_new_are_bad(host, running):
    good = running.config.read_text()
    running.configure(cooldwon=3)
    running.reload()
    host.delete(A.device)

    assert running.news() == [(A.device, "unplugged", "removed")]
    assert 'did you mean "cooldown"? Keeping the old' in running.run("status").stdout
    running.config.write_text(good)
    running.reload()
    assert running.status()["errors"] == []


def test_sighup_retries_a_failed_port(host, daemon):
    host.add(BRIDGE, "veth")
    host.add_tap(A.device)
    daemon.bind(A)
    daemon.configure(max_attempts=1, cooldown=3600)
    daemon.start()
    daemon.news()
    host.delete(BRIDGE)
    assert daemon.news() == []
    daemon.reload()

    assert daemon.news() == [(A.device, "plugged", "present")]


def test_status_says_why_each_port_is_not_plugged(host, daemon):
    ports = [A, B, vm_port(3), make_port(4, admin_state_up=False), make_port(5, mtu=100_000)]
    daemon.bind(*ports)
    daemon.configure(max_attempts=1, attach_grace=600)
    for name in [port.device for port in ports if port != B] + ["tap\x1b[2J\udcff"]:
        host.add_tap(name)
    daemon.start()
    result, text = daemon.run("status", "--json"), daemon.run("status").stdout

    rows = [(row["state"], row["why"]) for row in json.loads(result.stdout)["ports"]]
    assert result.returncode == 0
    assert rows[:5] == [
        ("unbound", "no port that is bound to this host names this device"),
        ("plugged", None),
        ("waiting", "its device does not exist"),
        ("waiting", f"the hypervisor has not attached its device to {BRIDGE}"),
        ("down", "admin_state_up is false"),
    ]
    assert rows[5][0] == "failed" and "mtu greater than device maximum (attempt 1" in rows[5][1]
    assert "tap\\x1b[2J\\xff" in text and "\x1b" not in text
    assert len(json.loads(daemon.run("status", "--json", B.id).stdout)["ports"]) == 1
    checks = [daemon.run("status", "--check", *words) for words in ([A.id], [B.id], [])]
    assert [check.returncode for check in checks] == [0, 1, 1] and checks[0].stdout == "sound\n"
    assert "its device does not exist" in checks[1].stdout and "mtu greater" in checks[2].stdout


def test_status_says_when_no_agent_runs(running):
    running.stop(signal.SIGKILL)
    result = running.run("status")

    assert result.returncode == 1 and "no agent is running" in result.stdout
    assert "as last reported: 2 plugged" in result.stdout and "Neutron" not in result.stdout


def test_status_says_where_to_look_on_a_host_that_never_ran_one(daemon):
    result = daemon.run("status")

    assert (
        result.returncode == 1 and "no agent" in result.stdout and "neutron.conf" in result.stdout
    )


def test_systemd_hears_of_readiness_liveness_and_the_stop(daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0notify")
        systemd.settimeout(PATIENCE)
        daemon.start({"NOTIFY_SOCKET": "@notify", "WATCHDOG_USEC": "300000"})

        assert [systemd.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        daemon.signal(signal.SIGTERM)
        until(lambda: systemd.recv(64) == b"STOPPING=1")


class TestWait:
    def test_it_waits_around_a_rebuild(self, running):
        rebuild = in_child(f"maker.rebuild({A.device!r}, True)")
        result = running.run(
            "wait", "--device", A.id, "--event", "unplugged,plugged", "--", *rebuild
        )

        events = [json.loads(line)["event"] for line in result.stdout.splitlines()]
        assert result.returncode == 0 and events == ["unplugged", "plugged"]

    def test_a_timeout_names_the_ports_and_old_events_do_not_count(self, running):
        result = running.run("wait", "--device", A.device, "--device", "tapx", "--timeout", "0.1")

        assert result.returncode == 1 and f"no plugged event for {A.device}, tapx" in result.stderr
        assert "tapx is not a bound port" in result.stderr
        assert f"{A.device} is plugged already" in result.stderr

    def test_the_unplug_of_a_port_that_is_not_plugged_is_not_waited_for(self, running):
        assert running.run("wait", "--device", C.device, "--event", "unplugged").returncode == 0

    def test_a_command_that_fails_ends_it(self, running):
        result = running.run("wait", "--device", A.device, "--", "false")

        assert result.returncode == 1 and "false exited with 1" in result.stderr

    def test_without_an_agent_the_command_is_not_run(self, daemon, tmp_path):
        result = daemon.run("wait", "--device", "tap0", "--", "touch", tmp_path / "ran")

        assert result.returncode == 1 and "no agent is running" in result.stderr
        assert not (tmp_path / "ran").exists()

    def test_it_outlasts_a_restart_of_the_agent(self, host, running, spawn):
        arguments = "--config-file", running.config, "--device", A.device, "--", "echo", "in"
        waiting = spawn("wait", *arguments)
        until(lambda: waiting.out)
        running.stop(signal.SIGKILL)
        host.rebuild(A.device)
        running.start()

        assert waiting.end() == 0 and json.loads(waiting.out[1])["reason"] == "replugged"


def test_nova_hears_what_still_matters_after_an_outage_and_a_kill(host, daemon):
    vm = vm_port(9)
    with contextlib.closing(FakeNova()) as nova:
        daemon.configure("[DEFAULT]\ndebug = true\n" + nova_section(nova), attach_grace=0)
        daemon.bind(A, vm)
        daemon.start()
        for port in (A, vm):
            host.add_tap(port.device)
        daemon.settle()
        nova.fault = lambda events: 503
        for count in (4, 6, 8):
            host.rebuild(vm.device)
            until(lambda count=count: len(daemon.events()) == count)
        until(lambda: "Nova answered 503" in daemon.run("status").stdout)
        daemon.stop(signal.SIGKILL)
        assert not daemon.command.logged("hunter2") and not daemon.command.logged("secret-token")
        nova.fault = lambda events: None
        daemon.start()
        daemon.settle()

        assert nova.events == [(vm.id, "plugged"), (vm.id, "unplugged"), (vm.id, "plugged")]


def test_a_restart_sends_nova_only_what_it_has_not_taken(host, daemon):
    stuck, other = vm_port(8, device_id=A.id), vm_port(9)
    with contextlib.closing(FakeNova()) as nova:
        nova.codes[stuck.device_id] = 422
        daemon.configure(nova_section(nova), attach_grace=0)
        daemon.bind(stuck, other)
        for port in (stuck, other):
            host.add_tap(port.device)
        daemon.start()
        until(lambda: nova.events and daemon.status()["sinks"][1]["backlog"] == 1)
        daemon.stop(signal.SIGKILL)
        nova.codes.clear()
        daemon.start()
        daemon.settle()

        assert nova.events == [(other.id, "plugged"), (stuck.id, "plugged")]


@pytest.mark.parametrize(
    "tail",
    [
        "[DEFAULT]\nlog_file = /nowhere/log",
        "[DEFAULT]\nlog_dir = $state_path/log",
        "[nova]\nauth_type = $kind",
    ],
)
def test_what_check_config_refuses_does_not_end_a_running_agent(running, tail):
    running.configure(tail)
    result = running.run("check-config")
    running.reload()

    assert result.returncode == 2 and f"{running.config}:6: " in result.stderr
    assert "keeping the old settings" in running.status()["errors"][0]


def test_metrics_are_off_until_asked_for_and_then_on_loopback(host, daemon):
    def listening():
        rows = [line.split() for line in Path("/proc/thread-self/net/tcp").read_text().splitlines()]
        return [row[1] for row in rows if row[3] == "0A"]

    daemon.start()
    assert listening() == []
    daemon.stop()
    daemon.configure(metrics_port=0x2345, max_attempts=1)
    daemon.bind(A, B, make_port(3, mtu=100_000))
    for port in (A, C):
        host.add_tap(port.device)
    daemon.start()
    daemon.settle()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 0x2345)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()

    assert listening() == ["0100007F:2345"] and "tap0" not in text
    assert {
        'l2_scanner_ports{state="plugged"} 1.0',
        'l2_scanner_ports{state="waiting"} 1.0',
        'l2_scanner_ports{state="failed"} 1.0',
        'l2_scanner_ports{state="retrying"} 0.0',
        'l2_scanner_events_total{event="failed"} 1.0',
        "l2_scanner_overflows_total 0.0",
        "l2_scanner_retries_total 1.0",
        'l2_scanner_sink_backlog{sink="events"} 0.0',
        "l2_scanner_time_to_plugged_seconds_count 1.0",
    } <= set(text.splitlines())
