"""Reads the tables and the ipsets that the kernel has. It changes nothing."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable

from scanner.core.text import describe
from scanner.neutron.common import root
from scanner.neutron.firewall import spelling
from scanner.neutron.firewall.ebtables import PREFIXES
from scanner.neutron.firewall.names import EBTABLES, SHARED_CHAIN

LOG = logging.getLogger(__name__)

# A table that only "contains incompatible base-chains" is printed all the same.
UNPRINTED = re.compile(r"^# Table `(\w+)' is incompatible", re.MULTILINE)
_TABLE = re.compile(r"\*(?<=\n\*)(\w+)\n")  # a search for "^" would try every character
_QUOTED = re.compile(r' "[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)


class SavedTable(dict[str, list[str]]):
    """The rules of each chain."""

    def __init__(self) -> None:
        self.policies: dict[str, str] = {}  # what becomes of a packet at the end of a chain
        self.have_dropped: set[str] = set()  # other programs' chains that have had a DROP in them


Tables = dict[str, SavedTable]


def uses_nft(program: str) -> bool:
    try:
        return "nf_tables" in root.execute([program, "-V"])
    except (RuntimeError, OSError):  # a host that uses no such table need not have the program
        return False


def read_tables(
    program: str, is_nft: bool, seconds: int | None = None
) -> tuple[Tables, dict[str, str]]:
    """Return the tables that `program` can print, and why it cannot print the others."""
    if program != EBTABLES:
        text = root.execute([f"{program}-save"], seconds=seconds)
    elif is_nft:  # where a listing would write
        text = root.execute(["ebtables-nft-save"], seconds=seconds)
    else:
        text = as_saved(root.execute(["ebtables", "-t", "nat", "--concurrent", "-L"]))
    why = "it holds a rule that only nft can show, so delete that one with nft"
    tables, unreadable = Tables(), dict.fromkeys(UNPRINTED.findall(text), why)
    for name, lines in split_tables(text):
        if program == EBTABLES or "\nCOMMIT\n" in f"\n{lines}":
            tables[name] = _chains(lines, program)
        else:
            unreadable[name] = "its listing is cut short"
    return tables, unreadable


def split_tables(text: str) -> list[tuple[str, str]]:
    """Return the name and the lines of each table in a saved text, with each rule on one line."""
    _, *parts = _TABLE.split(_on_one_line(f"\n{text}"))
    return list(zip(parts[::2], parts[1::2]))


def read_chains(program: str, table: str, chains: set[str]) -> SavedTable | None:
    """Return a few chains, at a cost that does not grow with the table, or None if that fails."""
    script = "\n".join([f"*{table}", *(f"-S {chain}" for chain in chains), "COMMIT", ""])
    try:
        text = root.execute([f"{program}-restore", "--noflush"], script)
    except RuntimeError as error:
        LOG.debug("Cannot list single chains: %s", describe(error))
        return None
    found = _chains(re.sub(r"^-[NP] ", ":", _on_one_line(text), flags=re.M), program)
    return found if found.keys() == chains and not UNPRINTED.search(text) else None


def save_sets(names: Iterable[str]) -> str:
    """Other programs' sets can be huge, so they are read only if one of `names` is gone."""
    try:
        return root.execute(["ipset", "restore"], "".join(f"save {name}\n" for name in names))
    except RuntimeError:
        return root.execute(["ipset", "save"])


def parse_sets(text: str) -> dict[str, dict[str, bool]]:
    """Return each member of each of Neutron's sets, and whether it matches."""
    sets: dict[str, dict[str, bool]] = {}
    for line in text.splitlines():
        verb, name, *words = line.split()
        if verb == "create":
            sets[name] = {}
        elif name.startswith("NIPv"):
            sets[name][spelling.member(words[0])] = "nomatch" not in words
    return sets


def neutrons_prefixes() -> tuple[str, ...]:
    """Return how its chains' names start. Most are named after the agent's program."""
    from neutron.agent.linux import iptables_manager

    shared = SHARED_CHAIN, "neutron-postrouting-bottom"
    return f"{iptables_manager.binary_name}-", *shared, *PREFIXES


def _on_one_line(text: str) -> str:
    """A comment or a log prefix may hold a newline, which is saved as it is."""
    return _QUOTED.sub(lambda quoted: quoted[0].replace("\n", " "), text)


def _chains(lines: str, program: str) -> SavedTable:
    table = SavedTable()
    for line in lines.split("\n"):
        if line.startswith(":"):
            name, policy, *_ = [*line[1:].split(), ""]
            table[name], table.policies[name] = [], policy
        elif line.startswith("-A "):
            name, _, rule = line[3:].partition(" ")
            table.setdefault(name, []).append(rule.strip())
    for name, policy in table.policies.items() if program == EBTABLES else ():
        # ebtables-nft shows the last DROP of a chain of Neutron's now as a rule, now as its policy.
        if policy == "DROP" and name.startswith(PREFIXES) and table[name][-1:] != ["-j DROP"]:
            table[name].append("-j DROP")
    return table


def as_saved(listing: str, table: str = "nat") -> str:
    """ebtables-legacy has no dependable program for saving."""
    lines, chain = [f"*{table}"], ""
    for line in _on_one_line(listing).split("\n"):
        if header := re.match(r"Bridge chain: (\S+), entries: \d+, policy: (\w+)", line):
            chain = header[1]
            lines.append(f":{chain} {header[2]}")
        elif line.startswith("-"):
            lines.append(f"-A {chain} {line}")
    return "\n".join([*lines, ""])
