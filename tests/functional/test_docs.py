"""The examples in the docs, run as they are written."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from keystoneauth1 import session, token_endpoint

from tests.fake_nova import FakeNova
from tests.helpers import PATIENCE, ROOT, SERVER, cannot_run, make_event, vm_port
from tests.packaging.steps import RELEASE_0_3_0


@pytest.fixture(params=[None, RELEASE_0_3_0], ids=["today", "0.3.0"])
def block(request):
    """Finds an example. Those that users may have copied from the last release must run too."""

    def read(page):
        if request.param is None:
            return (ROOT / page).read_text()
        status, text = subprocess.getstatusoutput(
            shlex.join(["git", "-C", str(ROOT), "show", f"{request.param}:{page}"])
        )
        if status:
            cannot_run("It needs git, and a clone with its history.")
        return text

    def block(page, word, language="python"):
        blocks = re.findall(f"```{language}\n(.*?)```", read(page), re.DOTALL)
        (code,) = (code for code in blocks if word in code)
        return code

    return block


def test_the_loop_like_neutrons_keeps_a_failed_removal_and_ends_at_a_close(block, host):
    calls = []

    def plug(name):
        calls.append(f"plug {name}")
        host.delete(name) if len(calls) == 1 else names["devices"].close()

    def unplug(name):
        calls.append(f"unplug {name}")
        if len(calls) == 2:
            host.add_tap(name)  # back by the next scan
            raise OSError

    host.add_tap("tap0")
    names = {"plug": plug, "unplug": unplug}
    exec(block("docs/library.md", "previous=info"), names)

    assert calls == ["plug tap0", "unplug tap0", "unplug tap0", "plug tap0"]


@pytest.mark.parametrize(
    ("page", "word", "printed"),
    [
        ("README.md", "for changes", ["{'tap0'} set() set()", "set() set() {'tap0'}"]),
        ("docs/library.md", "kinds=", ["here: tap0 MTU 1500", "gone: tap0", "here: tap0 MTU 1500"]),
        ("docs/library.md", "asyncio.run", ["tap0 has no carrier"] * 2),
    ],
)
def test_the_loops(block, host, real_taps, page, word, printed):
    host.add_tap("tap0")
    command = [sys.executable, "-uc", block(page, word)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as program:
        try:
            lines = [program.stdout.readline()]
            program.send_signal(signal.SIGSTOP)  # so that the rebuild falls into one scan
            os.waitpid(program.pid, os.WUNTRACED)
            host.rebuild("tap0")
            program.send_signal(signal.SIGCONT)
            lines += [program.stdout.readline() for _ in printed[1:]]
        finally:
            program.kill()

    assert list(map(str.strip, lines)) == printed


def test_the_unit_test(block):
    names = {}
    exec(block("docs/library.md", "def test_"), names)

    names["test_a_rebuild_is_a_replug"]()


def test_the_agent_as_a_class(block, host, capsys):
    host.add_tap("tap3f2a9c1e-77")
    exec(block("docs/library.md", "agent.bind"), {})

    assert '"reason": "bound"' in capsys.readouterr().out
    assert host.link("tap3f2a9c1e-77").mtu == 1450


def test_the_agent_as_a_command(block, host, real_taps, tmp_path):
    script = block("docs/agent.md", "check-config", "sh")
    # iproute2 may not be installed, so the tap is made beforehand.
    script = re.sub("^ip tuntap.*", "", script, flags=re.M)
    script = script.replace("sleep 2", "until [ -s events.jsonl ]; do :; done")
    host.add_tap("tap3f2a9c1e-77")
    script = script.replace("l2-scanner", f"{sys.executable} -m scanner")
    script = f"export PYTHONPATH={ROOT}\ntrap 'kill $! 2>&- || :; wait' EXIT\n{script}"
    output = subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, text=True, timeout=PATIENCE
    )

    assert "Config files: agent.conf" in output
    assert "Bound ports: 1." in output and "ports: 1 plugged" in output


def test_waiting_around_a_rebuild(block, host, capsys):
    hypervisor = SimpleNamespace(
        spawn=lambda port: host.boot(port.device, port.bridge),
        destroy=lambda port: host.delete(port.device),
    )
    exec(block("docs/nova.md", "hypervisor"), {"hypervisor": hypervisor, "port": vm_port(1)})

    assert capsys.readouterr().out == "['unplugged', 'plugged']\n"


def test_waiting_for_both_kinds_of_port(block):
    listeners, sent = [], []

    def plugged(port):
        sent.append(port)
        listeners[0](make_event("plugged", port_id=port))

    cloud = SimpleNamespace(
        on_event=listeners.append,
        network_info=[{"id": "late"}, {"id": "early", "vnic_type": "remote-managed"}],
        bind_ports=lambda: plugged("early"),
        plug_ports=lambda: plugged("late"),
    )
    exec(block("docs/nova.md", "split_vifs"), {"cloud": cloud})

    assert sent == ["early", "late"]


def test_telling_nova(block):
    with contextlib.closing(FakeNova()) as nova:
        names = {
            "session": session.Session(token_endpoint.Token(nova.url, "token")),
            "event": make_event("plugged", port_id="port", server_id=SERVER),
        }
        exec(block("docs/nova.md", "NovaSink"), names)

        assert nova.events == [("port", "plugged")]


def test_hotplug(block, neighbour):
    maker = neighbour.host
    maker.add("eth0", "veth")
    appliance = SimpleNamespace(
        netns=neighbour.name,
        attach=lambda mac: maker.add(f"eth{mac[-1]}", "veth", address=mac),
        detach=lambda mac: maker.delete("eth0"),
    )
    names = {"appliance": appliance}
    exec(block("docs/nova.md", "HotplugReconciler"), names)

    assert names["progress"].converged and maker.writer.find("eth0") is None


def test_the_mixins_of_another_agent(block, host):
    host.add_tap("tap0")
    names = {"MyManager": object, "CommonAgentLoop": object}
    exec(block("docs/mixins.md", "MyManager"), names)
    manager = names["Manager"]()

    with manager.device_scanner:
        assert manager.get_all_devices() == {"tap0"}
