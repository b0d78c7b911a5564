from hypothesis import given

from scanner.agent import PortsFile
from scanner.config import loading, novaconfig
from scanner.core.errors import ConfigError
from tests.mutations import MUTATIONS, mutate
from tests.unit import test_config, test_ports_file


def is_read_or_refused_in_one_line(path, read):
    try:
        read()
    except ConfigError as error:
        return str(error).startswith(f"{path}:") and str(error).isprintable()
    return True


def test_a_damaged_config_file(tmp_path):
    path = tmp_path / "agent.conf"

    @given(MUTATIONS)
    def check(mutations):
        path.write_bytes(mutate((test_config.CLEAN + test_config.NOVA).encode(), mutations))

        assert is_read_or_refused_in_one_line(
            path, lambda: novaconfig.make_sink(loading.load([("file", str(path))]))
        )

    check()


def test_a_damaged_ports_file(tmp_path):
    path = tmp_path / "ports.json"

    @given(MUTATIONS)
    def check(mutations):
        path.write_bytes(mutate(test_ports_file.CLEAN.encode(), mutations))

        assert is_read_or_refused_in_one_line(path, PortsFile(path, "cmp1").read)

    check()


def test_no_half_written_ports_file_is_taken_for_a_whole_one(tmp_path):
    path, whole = tmp_path / "ports.json", test_ports_file.CLEAN
    for length in range(len(whole)):
        path.write_text(whole[:length])
        try:
            ports = PortsFile(path).read()
        except ConfigError:
            ports = None

        assert ports is None
