"""Turns the many `ebtables` commands of Neutron's `arp_protect` into one transaction.

Neutron's own code still decides every rule. It runs with its `ebtables` function
replaced by one that collects the commands, and `ebtables-restore` then applies them.
"""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

from scanner.core.text import describe, printable
from scanner.neutron.patches import replaced

LOG = logging.getLogger(__name__)

# An argument that ebtables-restore reads back as that one argument, and as nothing more.
_PLAIN_ARGUMENT = re.compile(r"[A-Za-z0-9_.,:/-]{1,1000}")
_OLDEST_TESTED = 1, 8, 7
_MOST_REFUSALS = 3  # in a row, of transactions whose commands then worked one by one

Change = Callable[[], object]  # calls `arp_protect`, and can safely be called again


class Ebtables:
    def __init__(self) -> None:
        self._is_usable: bool | None = None  # None until the version is known
        self._refusals = 0

    def apply(self, change: Change) -> None:
        """Make `change` in one transaction if that works, and otherwise in the stock way."""
        refusal = None
        try:
            if self._transaction(change):
                return
        except Exception as error:
            refusal = error
        change()  # if this raises too, the fault is the port's or the host's
        if refusal is not None:
            self._refusals += 1
            if self._refusals == _MOST_REFUSALS:
                self._give_up(f"ebtables-nft-restore fails: {_cause(refusal)}")

    def try_at_once(self, change: Change) -> bool:
        """Make `change` in one transaction, or change nothing and return False."""
        try:
            return self._transaction(change)
        except Exception as error:
            LOG.debug("Cannot set anti-spoofing in one transaction: %s", _cause(error))
            return False

    def _transaction(self, change: Change) -> bool:
        """Return False if `change` cannot be put in a transaction, and raise if that fails."""
        if self._is_usable is None:
            self._check_version()
        if not self._is_usable:
            return False
        commands = _collect(change)
        if not all(_PLAIN_ARGUMENT.fullmatch(word) for command in commands for word in command):
            return False
        if commands:
            lines = ["*nat", *map(" ".join, commands), ""]
            _execute(["ebtables-nft-restore", "--noflush"], "\n".join(lines))
            LOG.debug("Applied %d ebtables commands in one transaction", len(commands))
            self._refusals = 0
        return True

    def _check_version(self) -> None:
        # The legacy restore writes the whole table back without taking ebtables' lock,
        # so it could undo what another program has just done.
        version = _execute(["ebtables", "-V"]).strip()
        numbers = tuple(map(int, re.findall("[0-9]+", version)[:3]))
        if "nf_tables" in version and numbers >= _OLDEST_TESTED:
            self._is_usable = True
        else:
            oldest = ".".join(map(str, _OLDEST_TESTED))
            self._give_up(f'it needs ebtables-nft {oldest} or newer, and this is "{version}"')

    def _give_up(self, why: str) -> None:
        self._is_usable = False
        LOG.warning(
            "Anti-spoofing is set in the stock way, which is slower. The quick way is off as %s",
            printable(why),
        )


def _collect(change: Change) -> list[list[str]]:
    """Return the commands that `change` would run.

    It lists the table only once. That serves all devices, as each has its own chains.
    """
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

    stock, commands = arp_protect.ebtables, []
    listing = functools.cache(lambda *command: stock(list(command)))

    def collect(command: list[str], table: str = "nat") -> Any:
        if table != "nat":
            raise ValueError(f"a command for the {table} table")
        if command[0] == "-L":
            return listing(*command)
        commands.append(command)
        return ""

    with replaced(arp_protect, "ebtables", collect):
        change()
    return commands


def _execute(command: list[str], text: str | None = None) -> str:
    """Run `command` through the privsep call that `arp_protect` uses."""
    from neutron.agent.linux import utils

    how = {"run_as_root": True, "privsep_exec": True, "log_fail_as_error": False}
    return str(utils.execute(command, process_input=text, **how))


def _cause(error: Exception) -> str:
    """Leave out the copy of the input that Neutron puts in a process's error."""
    return printable(str(error).rpartition("Stderr: ")[2].strip()) or describe(error)
