"""`check-config` and `status` on Neutron's files, with a stand-in for the agent."""

import contextlib
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from scanner.cli import dispatch, neutroncheck, neutronstatus, neutronview
from scanner.config import files
from scanner.control import ControlServer
from scanner.core.errors import ConfigError
from tests.helpers import ROOT

GOOD = """\
[securitygroup]
firewall_driver = iptables
[vxlan]
local_ip = 127.0.0.1
[agent]
root_helper = env
extensions = qos,l2_scanner
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command on a host with Neutron 25, and returns its exit code and its output."""

    def distribution(name):
        point = SimpleNamespace(group="neutron.agent.l2.extensions")
        return run.neutron and SimpleNamespace(version=run.neutron, entry_points=[point])

    def run(*words, texts=(GOOD,)):
        flags = []
        for number, text in enumerate([f"[DEFAULT]\nstate_path = {tmp_path}\n", *texts]):
            (path := tmp_path / f"{number}.ini").write_text(text)
            flags += ["--config-file", str(path)]
        return dispatch.run([*words, *flags]), capsys.readouterr().out

    run.neutron = "25.1.0"
    monkeypatch.setattr(signal, "pthread_sigmask", lambda *_: None)
    monkeypatch.setattr(neutroncheck, "_distribution", distribution)
    monkeypatch.setattr(neutroncheck, "_which", lambda name: name != "missing" and "/bin/true")
    monkeypatch.setattr(neutroncheck, "_is_local", "127.0.0.1".__eq__)
    monkeypatch.setattr(neutroncheck, "_is_roots_alone", lambda _: False)
    return run


def test_it_says_what_the_switch_will_do_and_writes_nothing(command, tmp_path):
    code, said = command("check-config")

    assert code == 0 and "25.1.0, its linuxbridge agent" in said and " will load" in said
    assert "QoS limits" in said and "started by: env" in said and "observe" not in said
    assert {path.suffix for path in tmp_path.iterdir()} == {".ini"}
    assert "only named" in command("check-config", texts=[GOOD, "[scanner]\nrepair = no"])[1]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("l2_scanner", "l2-scanner", '1.ini:7: did you mean "l2_scanner"'),
        ("l2_scanner", "l2_scanner  # ours", 'Neutron reads "qos,l2_scanner  # ours"'),
        ("extensions", "Extensions", '1.ini:7: Neutron reads ""'),
        ("extensions", "extension", 'ignores "extension" in [agent]'),
        ("extensions", "  extensions", '1.ini:7: Neutron reads ""'),
        ("[securitygroup]", "[security_group]", 'it reads "firewall_driver" in [securitygroup]'),
        ("= iptables", "= iptables_hybrid", "1.ini:2: no VM will be filtered"),
        ("127.0.0.1", "192.0.2.1", "no link of this host has 192.0.2.1"),
        ("127.0.0.1", "eth0", "1.ini:4: Neutron cannot read local_ip"),
        ("[vxlan]", "[linux_bridge]\nbridge_mappings = a:none\n[vxlan]", "no link called none"),
        ("[vxlan]", "[linux_bridge]\nbridge_mappings = lo\n[vxlan]", "is not NETWORK:LINK"),
        ("[vxlan]", "[scanner]\nrepairs = false\n[vxlan]", 'did you mean "repair"'),
        ("[vxlan]", "[scanner]\nprefixes = tap\n[vxlan]", "under Neutron it reads only"),
        ("[vxlan]", "[scanner]\nmax_rpcs = 99\n[vxlan]", "uses its default, 4"),
        ("l2_scanner", "l2_scanner\nextensions = qos", "1.ini:8: this list replaces the one at"),
    ],
)
def test_a_mistake_is_named_with_its_line(command, old, new, words):
    code, said = command("check-config", texts=[GOOD.replace(old, new)])

    assert code == 2 and words in said and said.endswith("NOT READY\n")


def test_a_file_that_neutron_cannot_read_is_refused_and_one_from_windows_is_not(command):
    with pytest.raises(ConfigError, match="Neutron cannot read its files"):
        command("check-config", texts=[f"\ufeff{GOOD}"])

    assert command("check-config", texts=[GOOD.replace("\n", "\r\n")])[0] == 0


@pytest.mark.parametrize(
    ("neutron", "old", "new", "words"),
    [
        (None, "", "", "Neutron is not installed"),
        ("25.1.0", ",l2_scanner", "", 'set "extensions = qos,l2_scanner"'),
        ("25.1.0", "env", "missing rootwrap", "missing, which starts Neutron's privsep"),
    ],
)
def test_what_else_is_in_the_way_fails_it(command, neutron, old, new, words):
    command.neutron = neutron
    code, said = command("check-config", texts=[GOOD.replace(old, new)])

    assert code == 1 and words in said


def test_a_late_release_needs_the_launcher_and_the_noop_driver(command):
    command.neutron, text = "29.0.0", "[macvtap]\nphysical_interface_mappings = a:lo\n"
    assert "will not start" in command("check-config", texts=[text])[1]

    code, said = command("check-config", texts=[text, "[securitygroup]\nfirewall_driver = noop"])
    assert code == 0 and "start it with l2-scanner-macvtap-agent" in said


@pytest.mark.parametrize(
    ("name", "text", "are_neutrons"),
    [
        ("neutron.conf", "[DEFAULT]\ndebug = true", True),
        ("x.conf", "[DEFAULT]\ntransport_url = rabbit://\n[scanner]\nrepair = false", True),
        ("neutron.conf", f"{GOOD}[scanner]\nports_file = ports.json", False),
        ("neutron.conf", "[scanner]\nprefixes = vnet", False),
        ("x.conf", "[scanner]\ncooldown = 3\n[nova]\nregion_name = a", False),
    ],
)
def test_the_standalone_agent_may_share_neutrons_file(tmp_path, name, text, are_neutrons):
    (tmp_path / name).write_text(text)

    assert files.read([("file", str(tmp_path / name))]).are_neutrons == are_neutrons


@pytest.mark.parametrize("flags", [(), ("--debug",)])
def test_status_speaks_only_of_neutrons_agent(command, flags):
    texts = [GOOD, "[DEFAULT]\nstate_path = /none\n[scanner]\ntypo = 1"]
    code, said = command("status", *flags, texts=texts)

    assert code == 1 and said.startswith("error: no agent answers in the state_path")


def test_a_plain_status_does_not_load_oslo(tmp_path):
    (tmp_path / "neutron.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    flags = "-X", "importtime", "-m", "scanner", "status", f"--config-dir={tmp_path}"
    result = subprocess.run([sys.executable, *flags], cwd=ROOT, capture_output=True, text=True)

    assert "no agent answers" in result.stdout and "oslo" not in result.stderr


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """The agent gives these in turn, and the last one for ever. Each sleep takes no time."""
    queue, now = [], [0.0]

    def answer(question):
        usual = {"agent": "neutron-agent", "age": 0, "why": None, "stuck": None, "ports": []}
        return {**usual, **(queue.pop(0) if queue[1:] else queue[0])}

    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=lambda s: now.append(now.pop() + s))
    monkeypatch.setattr(neutronstatus, "time", clock)
    with contextlib.closing(ControlServer(tmp_path / "l2-scanner-a.sock", answer, lambda: None)):
        yield queue


def test_the_gate_waits_for_a_fresh_look_that_is_sound(command, answers):
    answers += [{"why": "starting"}, {"age": 9}, {"why": "damage"}, {}, {"why": "too late"}]
    assert command("status", "--check", "--wait", "60") == (0, "sound\n")

    assert command("status", "--check", "--wait", "3") == (1, "not sound: too late\n")


def test_a_check_does_not_pass_on_an_old_look(command, answers):
    behind = {"age": 9, "is_behind": True}
    answers += [behind, behind, {"why": "damage"}, behind]
    assert command("status", "--check") == (1, "not sound: damage\n")

    too_busy = "not sound: the agent has been too busy to look at the host for 20 s\n"
    assert command("status", "--check") == (1, too_busy)

    answers[:] = [{"age": 9}]  # in a burst
    assert command("status", "--check") == (0, "sound\n")


def test_an_agent_that_drops_a_client_is_asked_again_and_not_called_stopped(command, answers):
    answers += [None, None, {}]  # its thread fails, and it closes the connection
    assert command("status", "--alive") == (0, "alive\n")

    answers[:] = [None]
    assert "too many questions" in command("status", "--alive")[1]


@pytest.mark.parametrize(
    ("causes", "words"),
    [([], "not known"), (["mac"], "not known"), (["mac", "ingress"], "nothing")],
)
def test_drops_that_could_not_be_read_are_not_shown_as_none(causes, words):
    counts = {cause: {"packets": 0} for cause in causes}
    row = {"guards": {"chains": {"ingress": "i", "mac": "m"}}, "dropped": counts}

    ((_, said),) = neutronview._dropped(row)
    assert said.startswith(words)


def test_alive_fails_only_for_an_agent_that_is_hung_or_stopped(command, answers, tmp_path):
    answers += [{"why": "no server", "stuck": "in a call"}, {"hung": "for 40 s in the scan"}, {}]
    assert command("status", "--alive") == (0, "alive\n")
    assert command("status", "--alive")[0] == 1

    ControlServer(tmp_path / "l2-scanner-b.sock", dict, lambda: None).close(keep_file=True)
    assert "is stopped" in command("status", "--alive")[1]


@pytest.mark.parametrize("flags", ["--wait 5", "--alive --check", "--alive tap0"])
def test_flags_that_do_not_go_together_are_refused(command, flags):
    with pytest.raises(ConfigError, match=flags.split()[0]):
        command("status", *flags.split())
