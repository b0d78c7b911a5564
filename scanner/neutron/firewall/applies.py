"""Notices when Neutron's own update of iptables has closed a hole that no look had found yet."""

from __future__ import annotations

from collections.abc import Callable

from scanner.neutron.common.interfaces import Iptables


def watch(manager: Iptables, note_hole: Callable[[], None]) -> None:
    """Come between an `IptablesManager` and its `_apply`, unless something has already."""
    if "_apply" in vars(manager):
        return
    stock, chains = manager._apply, set[str]()

    def apply() -> list[str]:
        commands = stock()
        # It had to move its jumps, or to make a chain that it had made before.
        made = {command.split()[0][1:] for command in commands if command.startswith(":")}
        if chains and (made & chains or any(c.startswith("-I FORWARD ") for c in commands)):
            note_hole()
        chains.clear()
        chains.update(f"{manager.wrap_name}-{name}" for name in manager.ipv4["filter"].chains)
        return commands

    manager._apply = apply
