"""Turns the many `ebtables` commands of Neutron's `arp_protect` into one transaction.

Neutron's own code still decides every rule. It runs with its `ebtables` function
replaced by one that collects the commands, and `ebtables-restore` then applies them.
"""

from __future__ import annotations

import functools
import logging
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from scanner.core.text import describe, printable
from scanner.neutron.common.addresses import with_plain_pairs
from scanner.neutron.common.interfaces import Details
from scanner.neutron.common.root import execute

LOG = logging.getLogger(__name__)

# An argument that ebtables-restore reads back as that one argument, and as nothing more.
_PLAIN_ARGUMENT = re.compile(r"[A-Za-z0-9_.,:/-]{1,1000}")
_OLDEST_TESTED = 1, 8, 7
_ALL_LINES = ""  # in a device's place
_MAC_PREFIX = "neutronMAC-"
PREFIXES = _MAC_PREFIX, "neutronARP-"  # of a tap's two chains

Change = Callable[[], object]  # calls `arp_protect`, and can safely be called again


class Ebtables:
    def __init__(self) -> None:
        self._is_usable: bool | None = None  # None until the version is known
        self._is_failing = False

    def apply(self, change: Change) -> None:
        """Make `change` in one transaction if that works, and otherwise in the stock way."""
        refusal = None
        try:
            if self._transaction({_ALL_LINES: change}):
                return
        except Exception as error:
            refusal = error
        change()  # if this raises too, the fault is the port's or the host's
        if refusal is not None and not self._is_failing:
            self._is_failing = True
            _warn(f"ebtables-nft-restore fails: {_cause(refusal)}")

    def try_at_once(self, changes: Mapping[str, Change], seem_new: bool) -> bool:
        """Make each device's change in one transaction, or change nothing and return False."""
        try:
            return (seem_new and self._try_without_listing(changes)) or self._transaction(changes)
        except Exception as error:
            LOG.debug("Cannot set anti-spoofing in one transaction: %s", _cause(error))
            return False

    def run(self, commands: list[list[str]]) -> None:
        """Run a repair's commands. Neutron's own call would retry a failing one for ever."""
        commands = [[*c, "-P", "DROP"] if c[0] == "-N" else c for c in commands]
        # A transaction has the lists of MACs last, so they must not be appended.
        commands = [["-I", *c[1:]] if c[0] == "-A" and _count_macs(c) else c for c in commands]
        if not (self.can_transact() and self._restore(commands)):
            for command in commands:
                execute(["ebtables", "-t", "nat", "--concurrent", *command])

    def _transaction(self, changes: Mapping[str, Change]) -> bool:
        """Return False if they cannot be put in a transaction, and raise if that fails."""
        return self.can_transact() and self._restore(_collect(changes))

    def _try_without_listing(self, changes: Mapping[str, Change]) -> bool:
        """A listing takes 0.16 s at 1,000 ports, and says nothing of a device that has no chain.

        If one has a chain after all, making that chain fails, and with it the transaction.
        """
        commands = _collect(changes, is_table_empty=True)
        made = {chain for verb, chain, *_ in commands if verb == "-N"}
        if not made.issuperset(_MAC_PREFIX + device for device in changes):
            return False  # one is to lose its rules
        try:
            return self.can_transact() and self._restore(commands)
        except RuntimeError:
            return False

    def can_transact(self) -> bool:
        if self._is_usable is None:
            self._check_version()
        return bool(self._is_usable)

    def _restore(self, commands: list[list[str]]) -> bool:
        if not all(_PLAIN_ARGUMENT.fullmatch(word) for command in commands for word in command):
            return False
        if commands:
            lines = ["*nat", *map(" ".join, sorted(commands, key=_count_macs)), ""]
            execute(["ebtables-nft-restore", "--noflush"], "\n".join(lines))
            LOG.debug("Applied %d ebtables commands in one transaction", len(commands))
            if self._is_failing:
                self._is_failing = False
                LOG.info("Anti-spoofing is set in the quick way again")
        return True

    def _check_version(self) -> None:
        # The legacy restore writes the whole table back without taking ebtables' lock,
        # so it could undo what another program has just done.
        version = execute(["ebtables", "-V"]).strip()
        numbers = tuple(map(int, re.findall("[0-9]+", version)[:3]))
        self._is_usable = "nf_tables" in version and numbers >= _OLDEST_TESTED
        if not self._is_usable:
            oldest = ".".join(map(str, _OLDEST_TESTED))
            _warn(f'it needs ebtables-nft {oldest} or newer, and this is "{version}"')


def rules(details: Details) -> dict[str, list[str]]:
    """Return the rules that Neutron gives a port on an empty table, by chain."""
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect
    from neutron_lib.utils import net

    chains: dict[str, list[str]] = {}
    if details.get("port_security_enabled", True) and not net.is_port_trusted(details):
        protect = arp_protect.setup_arp_spoofing_protection
        changes = {_ALL_LINES: lambda: protect(details["device"], with_plain_pairs(details))}
        for verb, chain, *rule in _collect(changes, is_table_empty=True):
            found = chains.setdefault(chain, [])
            if verb in ("-A", "-I"):
                found.insert(len(found) if verb == "-A" else 0, " ".join(rule))
    return chains


def empty_mac_chains_by_flushing() -> None:
    """Replace the way in which `arp_protect` clears a port's old MAC rules.

    Neutron 21.0 deletes each rule, which fails under ebtables-nft and is retried for ever.
    Later releases flush the chain, but leave one that is empty without its last DROP.
    """
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

    def flush(device: str, listing: list[str]) -> None:
        chain = arp_protect.MAC_CHAIN_PREFIX + device
        if arp_protect.chain_exists(chain, listing):
            arp_protect.ebtables(["-F", chain])
            arp_protect.ebtables(["-A", chain, "-j", "DROP"])

    arp_protect._delete_vif_mac_rules = flush


def _count_macs(command: list[str]) -> int:
    """Before 1.8.9 the restore overruns its heap if a list of MACs follows a longer one.

    Each list goes to the top of its own chain, so it can come after all other commands.
    """
    if "--among-src" not in command:
        return 0
    return len(command[command.index("--among-src") + 1].split(","))


def _warn(why: str) -> None:
    LOG.warning(
        "Anti-spoofing is set in the stock way, which is slower. The quick way is off as %s",
        printable(why),
    )


def _collect(changes: Mapping[str, Change], is_table_empty: bool = False) -> list[list[str]]:
    """Return the commands that the changes, by device, would run.

    It lists the table only once, and shows each change only its own device's lines. Neutron goes
    through them all several times for each port.
    """
    from neutron.plugins.ml2.drivers.linuxbridge.agent import arp_protect

    stock, commands, thread = arp_protect.ebtables, [], threading.get_ident()
    device = _ALL_LINES
    listing = functools.cache(lambda *command: stock(list(command)).splitlines())

    def collect(command: list[str], table: str = "nat") -> Any:
        if threading.get_ident() != thread:
            return stock(command, table)
        if table != "nat":
            raise ValueError(f"a command for the {table} table")
        if command[0] == "-L":
            lines = () if is_table_empty else listing(*command)
            return "\n".join(line for line in lines if device in line)
        commands.append(command)
        return ""

    arp_protect.ebtables = collect
    try:
        for device in changes:  # `collect` reads it
            changes[device]()
    finally:
        arp_protect.ebtables = stock
    return commands


def _cause(error: Exception) -> str:
    """Leave out the copy of the input that Neutron puts in a process's error."""
    return printable(str(error).rpartition("Stderr: ")[2].strip()) or describe(error)
