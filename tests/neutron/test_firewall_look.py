"""The look for damage, on the real iptables."""

import subprocess

import pytest
from neutron.agent.linux import iptables_manager

from scanner.neutron.repair import firewall
from tests.neutron.stack import KINDS
from tests.neutron.test_anti_spoofing import programs

__all__ = ["programs"]
__test__ = "linuxbridge" in KINDS


@pytest.mark.parametrize("table", ["filter", "raw"])
def test_a_healthy_host_costs_one_small_listing_and_a_flush_is_found(programs, table):
    manager = iptables_manager.IptablesManager(state_less=True, binary_name="agent")
    manager._apply_synchronized()
    programs.run.clear()

    assert not list(firewall._in_iptables(manager, is_whole=False))
    assert [command[0] for command, _ in programs.run] == ["iptables-restore"]
    subprocess.run(["iptables", "-t", table, "-F"], check=True)
    assert list(firewall._in_iptables(manager, is_whole=False)) == ["iptables"]
