import pytest

from scanner.neutron.firewall import spelling


@pytest.fixture(autouse=True)
def no_rule_is_read_yet():
    """A rule in the cache would hide a fault in reading it."""
    spelling.options.cache_clear()


@pytest.fixture
def outputs(monkeypatch):
    """What each command prints, by its words and any input. Every other command fails."""
    known = {}

    def execute(command, text=None, seconds=None):
        asked = " ".join(command) if text is None else (" ".join(command), text)
        if asked not in known:
            raise RuntimeError(f"{asked} has failed")
        return known[asked]

    monkeypatch.setattr("scanner.neutron.common.root.execute", execute)
    return known
