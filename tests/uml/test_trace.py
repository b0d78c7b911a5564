"""The legacy tables cannot be traced, so `trace` shows which of a port's drop counters grew."""

import signal

import pytest

from tests.neutron.stack import BIN
from tests.uml.ends import can_open, can_spoof
from tests.uml.inside import Remote

pytestmark = pytest.mark.timeout(1800)


def test_the_counters_of_iptables_and_ebtables(stack, vm):
    output, remote = stack.folder / "trace.out", Remote()
    remote.connect()
    output.touch()
    command = [BIN / "l2-scanner", "trace", "--config-file", stack.config, vm.id, "--seconds", "0"]
    running = remote.process(command, output)
    stack.until(lambda: stack.log("trace"))

    assert not can_spoof(vm.end, vm.vlan.far) and not can_open(vm.vlan.far, vm.end, "udp")
    running.send_signal(signal.SIGINT)

    assert running.wait() == 0, stack.log("trace")
    for words in ("no ingress rule", "their source MAC", "ARP from an address", "legacy tables"):
        assert words in stack.log("trace")
    assert "egress" not in stack.log("trace")
