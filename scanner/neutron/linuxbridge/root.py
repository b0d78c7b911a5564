"""Runs a program as root, through the privsep call that Neutron uses for its own."""

from __future__ import annotations


def execute(command: list[str], text: str | None = None) -> str:
    from neutron.agent.linux import utils

    how = {"run_as_root": True, "privsep_exec": True, "log_fail_as_error": False}
    return str(utils.execute(command, process_input=text, **how))
