import pytest
from oslo_config import cfg

from scanner import ScannerError
from scanner.neutron import ScannerLoopMixin, loop, settings, takeover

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
        ("scanner", "max-attempts", 'did you mean "max_attempts"?'),
        ("SCANNER", "MAX_ATTEMPTS", 'did you mean "max_attempts"?'),
        ("scanner", "max_atempts", 'did you mean "max_attempts"?'),
        ("scanner", "ports_file", "under Neutron it reads only max_attempts, retry_delay"),
        ("scaner", "max_attempts", "it belongs in [scanner]"),
        (" scanner ", "max_attempts", "it belongs in [scanner]"),
        ("agent", "max_attempts", "it belongs in [scanner]"),
        ("DEFAULT", "max_attempts", "it belongs in [scanner]"),
    ],
)
def test_a_key_that_oslo_passes_over_gets_a_warning(tmp_path, caplog, section, key, advice):
    options = settings.read(parsed(tmp_path, f"[{section}]\n{key} = 3\n"))

    assert (options["max_attempts"], options["cooldown"]) == (5, 30)
    (warning,) = (r.getMessage() for r in caplog.records if r.name == settings.__name__)
    assert f'local.conf: "{key}" in [{section}]' in warning and advice in warning


def test_good_keys_and_other_peoples_get_none(tmp_path, caplog):
    text = "[Scanner]\nmax_attempts = 3\n[agent]\nextensions = qos\n[database]\ncooldown = 1\n"

    assert settings.read(parsed(tmp_path, text))["max_attempts"] == 3
    assert not caplog.records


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


@pytest.mark.parametrize(
    ("how", "text", "cause"),
    [
        ({"manager": "VendorManager"}, "", "CommonAgentLoop with a VendorManager"),
        ({"name": "OVSNeutronAgent"}, "", "this is a OVSNeutronAgent"),
        ({"methods": {}}, "", "has no start, stop, daemon_loop"),
        ({}, "[scanner]\nretry_delay = soon\n", "retry_delay"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(configure, how, text, cause):
    configure(text)
    agent = stock_loop(**how)
    before = type(agent), type(agent.mgr)

    with pytest.raises(ScannerError, match=cause):
        takeover.take_over(agent)
    assert (type(agent), type(agent.mgr)) == before
