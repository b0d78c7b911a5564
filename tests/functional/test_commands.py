"""`list`, `watch` and `demo`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

import scanner
from scanner.control import NEUTRON_SOCKETS
from tests.functional.processes import L2_SCANNER, run
from tests.helpers import PATIENCE, ROOT, until

NASTY, SHOWN = "tap\x1b[2J\udcff", "tap\\x1b[2J\\xff"


def test_list(host):
    host.add("br0", "bridge")
    tap = host.boot(NASTY, "br0")

    assert json.loads(run("list", "--json").stdout) == [tap._asdict()]
    row = run("list").stdout.splitlines()[1].split()
    assert row == [SHOWN, str(tap.ifindex), tap.mac, tap.kind, "br0", "1500", "up"]


def test_list_takes_a_prefix_and_a_namespace(neighbour):
    neighbour.host.add("br0", "bridge")
    result = run("--debug", "list", "--json", "--netns", neighbour.name, "--prefix", "br")

    assert [link["name"] for link in json.loads(result.stdout)] == ["br0"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_watch_json_holds_no_scans_and_no_logs(host, spawn, how):
    host.add_tap(NASTY)
    watch = spawn("watch", "--json", "--debug")
    until(lambda: watch.out)
    host.rebuild(NASTY)
    until(lambda: len(watch.out) == 3)

    assert watch.end(how) == 0 and not watch.logged("Traceback") and not watch.logged("\x1b[2J")
    events = [(e["seq"], e["event"], e["device"]) for e in map(json.loads, watch.out)]
    assert events == [(1, "plugged", NASTY), (2, "unplugged", NASTY), (3, "plugged", NASTY)]


def test_watch_shows_each_scan_and_then_its_events(host, spawn):
    watch = spawn("watch")
    until(lambda: watch.out)
    tap = host.add_tap(NASTY)
    until(lambda: len(watch.out) == 3)
    host.set(NASTY, mtu=1400)
    until(lambda: len(watch.out) == 4)

    assert watch.end(signal.SIGINT) == 0 and watch.err == []
    assert [" ".join(line.split()[1:]) for line in watch.out] == [
        "scan no devices yet",
        f"scan added {SHOWN}",
        f"plugged {SHOWN} (added, ifindex {tap.ifindex})",
        f"scan changed {SHOWN} (mtu 1500 -> 1400)",
    ]


def test_watch_says_what_changed(host, spawn):
    bridge = host.add("br\x1b", "bridge")
    host.add_tap("tap0")
    words, lines = spawn("watch"), spawn("watch", "--json")
    until(lambda: len(words.out) == 2 and lines.out)

    def after(*actions):
        """Return what the two print, when the actions fall into one scan."""
        counts = len(words.out), len(lines.out)
        for watch in (words, lines):
            watch.process.send_signal(signal.SIGSTOP)
            os.waitpid(watch.process.pid, os.WUNTRACED)
        for action in actions:
            action()
        for watch in (words, lines):
            watch.process.send_signal(signal.SIGCONT)
        until(lambda: len(words.out) > counts[0] and len(lines.out) > counts[1])
        return words.out[-1].split("changed tap0 ")[1], json.loads(lines.out[-1])["changes"]

    assert after(lambda: host.set("tap0", master=bridge.ifindex, up=True)) == (
        "(master none -> br\\x1b, down -> up)",
        {"master": [None, bridge.ifindex], "up": [False, True]},
    )
    assert after(lambda: host.delete(bridge.name))[0] == "(master br\\x1b -> none)"
    there_and_back = (lambda mtu=mtu: host.set("tap0", mtu=mtu) for mtu in (1400, 1500))
    assert after(*there_and_back) == ("(and changed back)", {})
    event, change = map(json.loads, lines.out[:2])
    assert [*change] == [*event, "changes"] and (change["seq"], change["event"]) == (1, "changed")


def test_watch_ends_when_its_reader_leaves():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*L2_SCANNER, "watch"], cwd=ROOT, **pipes) as watch:
        watch.stdout.readline()
        watch.stdout.close()

        assert watch.wait(PATIENCE) == 0 and watch.stderr.read() == b""


def test_demo_shows_what_polling_misses_and_touches_nothing(host):
    result = run("demo")

    rows = [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()]
    assert (result.returncode, result.stderr, list(host.kernel(""))) == (0, "", ["lo"])
    for row in (
        ["scan", "updated", "updated, replugged"],
        ["events", "plugged", "unplugged, then plugged"],
        ["scan", "nothing", "updated, replugged"],
        ["events", "nothing", "unplugged, then plugged"],
        ["bind-time port", "timed out", "got plugged (bound)"],
        ["plug-time port", "got plugged (added)", "got plugged (added)"],
        ["B", "nobody is told", "failed: no free PCI slot"],
        ["C", "not attached", "attached"],
    ):
        assert row in rows
    stamps = [row[1:] for row in rows if re.fullmatch(r"\d+ -> None|None -> \d+", row[0])]
    assert stamps == [["updated", "updated"], ["updated", "updated, replugged"]]


def test_demo_says_when_it_may_make_no_namespace():
    # The limits are those of a user namespace that the child makes for itself.
    code = """
import sys
from pathlib import Path
from scanner.cli.main import main
from scanner.netlink import namespace
namespace.libc("unshare", namespace.CLONE_NEWUSER)
for kind in ("net", "user"):
    Path(f"/proc/sys/user/max_{kind}_namespaces").write_text("0")
sys.exit(main(["demo"]))
"""
    result = run(code, program=[sys.executable, "-c"])

    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "run as root, or allow unprivileged user namespaces" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["list", "--netns", "nowhere"], 'namespace "nowhere" does not exist'),
        (["watch", "--prefix", ""], "cannot be empty"),
        (["watch", "--prefix", "x" * 16], "longer than a link name"),
        (["agent", "--config-file", "/nowhere.conf"], "/nowhere.conf: No such file"),
        (["list", "--log-file", "/nowhere/log"], "cannot set up logging"),
        (["wait", "--device", "tap0", "--timeout", "nan"], "expected seconds"),
        (["wait", "--device", "tap0", "--event", "up"], "is not plugged, unplugged or failed"),
        ([], "COMMAND"),
    ],
)
def test_wrong_usage_exits_with_2_and_the_cause(arguments, cause):
    result = run(*arguments)

    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


def test_version():
    assert run("--version").stdout == f"l2-scanner {scanner.__version__}\n"


def test_list_chooses_by_kind_of_any_name_unless_a_prefix_is_given(host):
    for name, kind in [("br0", "bridge"), ("tapbr", "bridge"), ("tapveth", "veth")]:
        host.add(name, kind)

    def listed(*flags):
        return [link["name"] for link in json.loads(run("list", "--json", *flags).stdout)]

    assert listed("--kind", "bridge") == ["br0", "tapbr"]
    assert listed("--kind", "bridge,veth", "--prefix", "tap") == ["tapbr", "tapveth"]


def test_watch_chooses_by_kind(host, spawn):
    host.add("tapveth", "veth")
    host.add("vbr0", "bridge")

    watch = spawn("watch", "--json", "--kind", "bridge")

    assert json.loads(until(lambda: watch.out)[0])["device"] == "vbr0"


@pytest.mark.parametrize(
    "text",
    [
        "[DEFAULT]\nstate_path = {}\n".format,
        "\ufeff[DEFAULT]\r\nstate_path={}\r\n".format,
        lambda path: f"[DEFAULT]\ntop = {path.parent}\nstate_path = $top/{path.name}\n",
        "[DEFAULT]\nstate_path = {}\n[nova]\npassword = a$b\n[scanner]\ncooldown = soon\n".format,
    ],
)
def test_status_finds_a_stopped_neutron_agent_under_its_state_path(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    config = tmp_path / "neutron.conf"
    config.write_text(text(tmp_path))
    assert "no agent answers" in run("status", "--config-file", config).stdout
    with socket.socket(socket.AF_UNIX) as left_over:
        left_over.bind(NEUTRON_SOCKETS.replace("*", "agent"))

    check = run("status", "--config-file", config, "--check")
    metrics = run("status", "--config-file", config, "--prometheus")

    assert check.returncode == 1 and re.match("not sound: .* it is stopped", check.stdout)
    assert metrics.returncode == 0 and "\nl2_scanner_up 0\n" in metrics.stdout
