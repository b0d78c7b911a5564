import subprocess
import sys

import pytest
from oslo_config import cfg

from scanner import ScannerError
from scanner.config import loading
from scanner.neutron import ScannerLoopMixin, loop, settings, takeover
from tests.helpers import ROOT

METHODS = dict.fromkeys(loop.OVERRIDES, lambda self: None)


def parsed(tmp_path, text):
    (tmp_path / "neutron.conf").write_text("[scanner]\ncooldown = 30\n")
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/local.conf").write_text(text)
    conf = cfg.ConfigOpts()
    conf(["--config-file", f"{tmp_path}/neutron.conf", "--config-dir", f"{tmp_path}/conf.d"])
    return conf


@pytest.mark.parametrize(
    ("section", "key", "advice"),
    [
        ("scanner", "max_atempts", 'did you mean "max_attempts"?'),
        ("scanner", "ports_file", "under Neutron it reads only max_attempts, retry_delay"),
        ("scaner", "max_attempts", "it belongs in [scanner]"),
        ("agent", "max_attempts", "it belongs in [scanner]"),
        ("DEFAULT", "max_attempts", "it belongs in [scanner]"),
    ],
)
def test_a_key_that_does_not_count_gets_a_warning(tmp_path, caplog, section, key, advice):
    options = settings.read(parsed(tmp_path, f"[{section}]\n{key} = 3\n"))

    assert (options["max_attempts"], options["cooldown"]) == (5, 30)
    (warning,) = (r.getMessage() for r in caplog.records if r.name == settings.__name__)
    assert f'local.conf:2: "{key}" in [{section}]' in warning and advice in warning


def test_good_keys_and_other_peoples_get_none(tmp_path, caplog):
    text = "[Scanner]\nmax_attempts = 3\n[agent]\nextensions = qos\n[database]\ncooldown = 1\n"

    assert settings.read(parsed(tmp_path, text))["max_attempts"] == 3
    assert not caplog.records


@pytest.mark.parametrize(
    "text",
    [
        "[scanner]\nmax_attempts = 3  # three",
        '[scanner]\nmax_attempts = "3" ; three',
        "[scanner]\nmax-attempts: 3",
        "[ SCANNER ]\nMAX_ATTEMPTS = 3",
        "[scanner]\nretry_delay = 2 s\n  max_attempts = 3\nrepair = Off  # for now",
        "[scanner]\nmax_attempts = 3\ncooldown =",
        "[scanner]\nmax_attempts = 3\nretry_delay = $cooldown\nmax_rpcs = $max_attempts",
        "[DEFAULT]\na = 3  # three\nb = $a\n[scanner]\nmax_attempts = ${DEFAULT.b}\ncooldown = $b",
    ],
)
def test_a_file_means_the_same_to_check_config_and_under_neutron(tmp_path, caplog, text):
    options = settings.read(parsed(tmp_path, text))
    checked = loading.load([("file", f"{tmp_path}/neutron.conf"), ("dir", f"{tmp_path}/conf.d")])

    assert options == {name: checked.scanner[name] for name in options}
    assert options["max_attempts"] == 3 and not caplog.records


@pytest.mark.parametrize(
    ("name", "value", "default"),
    [
        ("cooldown", "soon", 60),
        ("max_attempts", "0", 5),
        ("max_attempts", "3\n  4", 5),
        ("retry_delay", "$unset", 1),
        ("retry_delay", "$retry_delay", 1),
        ("retry_delay", "$a\n[DEFAULT]\na = $a$a", 1),
        ("receive_buffer", "1 TB", None),
        ("repair", "maybe", True),
    ],
)
def test_a_bad_value_gets_a_warning_and_its_default(tmp_path, caplog, name, value, default):
    conf = parsed(tmp_path, f"[scanner]\nmax_rpcs = 2\n{name} = {value}\n")
    options = settings.read(conf)

    assert (options[name], options["max_rpcs"]) == (default, 2)
    (warning,) = caplog.messages
    assert f"local.conf:3: {name}" in warning and "l2-scanner uses its default" in warning
    assert "scanner" not in conf  # or Neutron would meet the value when it logs its options


def test_a_key_that_one_file_sets_twice_gets_a_warning_and_its_last_value(tmp_path, caplog):
    assert settings.read(parsed(tmp_path, "[scanner]\nmax_rpcs = 2\nmax_rpcs = 3"))["max_rpcs"] == 3
    assert "local.conf:3: max_rpcs is set differently on line 2" in caplog.text


def test_a_file_that_has_gone_gets_a_warning_and_the_others_count(tmp_path, caplog):
    conf = parsed(tmp_path, "[scanner]\nmax_rpcs = 2\n")
    (tmp_path / "neutron.conf").unlink()

    assert settings.read(conf)["max_rpcs"] == 2 and "neutron.conf: No such file" in caplog.text


def test_the_last_file_on_the_command_line_wins(tmp_path, monkeypatch):
    parsed(tmp_path, "[scanner]\ncooldown = 10\n")
    flags = ["--config-dir", f"{tmp_path}/conf.d", f"--config-file={tmp_path}/neutron.conf"]
    monkeypatch.setattr(sys, "argv", ["agent", *flags])
    conf = cfg.ConfigOpts()
    conf(flags)

    assert settings.read(conf)["cooldown"] == 30


def test_oslos_environment_variable_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("OS_SCANNER__COOLDOWN", "7")

    assert settings.read(parsed(tmp_path, ""))["cooldown"] == 7


def test_the_settings_leave_oslo_log_to_neutron():
    """Registering its options, as the commands do, would redirect Neutron's log formats."""
    code = "import sys, scanner.neutron.settings; print('scanner.config.logoptions' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"False\n"


@pytest.mark.parametrize(("text", "repair"), [("", True), ("[scanner]\nrepair = false", False)])
def test_repair_is_on_unless_it_is_turned_off(tmp_path, text, repair):
    assert settings.read(parsed(tmp_path, text))["repair"] is repair


def stock_loop(name="CommonAgentLoop", manager="MacvtapManager", methods=METHODS):
    made = type(name, (), methods)()
    made.mgr = type(manager, (), {})()
    return made


@pytest.fixture
def configure(tmp_path, monkeypatch):
    read = settings.read
    return lambda text: monkeypatch.setattr(settings, "read", lambda: read(parsed(tmp_path, text)))


def test_a_stock_loop_is_taken_over_once(configure):
    configure("[scanner]\nreceive_buffer = 1 MiB\n")
    agent = stock_loop()
    takeover.take_over(agent)
    taken = type(agent), type(agent.mgr)
    takeover.take_over(agent)

    assert isinstance(agent, ScannerLoopMixin) and taken == (type(agent), type(agent.mgr))
    assert agent.scanner_cooldown == 30
    assert (agent.mgr.scanner_key, agent.mgr.scanner_receive_buffer) == ("mac", 1 << 20)


def test_the_takeover_goes_on_past_a_bad_value(configure):
    configure("[scanner]\nretry_delay = soon\n")
    agent = stock_loop()
    takeover.take_over(agent)

    assert isinstance(agent, ScannerLoopMixin) and agent.scanner_retry_delay == 1


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"manager": "VendorManager"}, "CommonAgentLoop with a VendorManager"),
        ({"name": "OVSNeutronAgent"}, "this is a OVSNeutronAgent"),
        ({"methods": {}}, "has no start, stop, reset"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(configure, how, cause):
    configure("")
    agent = stock_loop(**how)
    before = type(agent), type(agent.mgr)

    with pytest.raises(ScannerError, match=cause):
        takeover.take_over(agent)
    assert (type(agent), type(agent.mgr)) == before
