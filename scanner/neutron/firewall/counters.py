"""Reads from the kernel's counters how many packets a port's filters have dropped.

It changes nothing, and imports nothing of Neutron's: the caller says how to run a program as root.
"""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping

from scanner.neutron.firewall import spelling

Run = Callable[[list[str]], str]  # returns the output, or raises RuntimeError or OSError
Counted = Iterator[tuple[int, str]]  # rules, each with the packets that it has matched

# What each count is of.
CAUSES = {
    "ingress": "no ingress rule admits them; other guests' broadcasts count too",
    "egress": "no egress rule admits them",
    "invalid": "they belong to no known connection",
    "address": "anti-spoofing: their source address is not the port's",
    "mac": "anti-spoofing: their source MAC is not the port's",
    "arp": "anti-spoofing: ARP from an address that is not the port's",
    "server": "anti-spoofing: the guest acts as a DHCP server or an IPv6 router",
}
_EBTABLES_ROLES = "mac", "arp"
_SERVERS = (
    {"-p": "17", "--sport": "67", "--dport": "68"},
    {"-p": "17", "--sport": "547", "--dport": "546"},
    {"-p": "58", "--icmp-type": "134"},
)


def dropped(chains: Mapping[str, str], run: Run) -> dict[str, int]:
    """Return the packets dropped for each of `CAUSES`, leaving out those that cannot be read.

    `chains` are the port's, by role. A count starts again when its rule is written again.
    """
    counts: collections.Counter[str] = collections.Counter()
    ebtables = _Ebtables(run)
    for role, chain in chains.items():
        for program in ("ebtables",) if role in _EBTABLES_ROLES else ("iptables", "ip6tables"):
            with contextlib.suppress(RuntimeError, OSError):  # no such chain, or no such program
                is_ebtables = program == "ebtables"
                rules = ebtables.rules(chain) if is_ebtables else _iptables(program, chain, run)
                for packets, rule in rules:
                    if found := cause(role, rule):
                        counts[found] += packets
    return {name: counts[name] for name in CAUSES if name in counts}


def cause(role: str, rule: str) -> str | None:
    """Return why Neutron's `rule` in a port's chain drops packets, or None if it is no such rule.

    The last DROP is in a chain that all ports share, so it is the jump to it that counts.
    """
    options, target = spelling.options(rule), spelling.target(rule)
    matches = {flag: value for flag, value in options.items() if flag != "-j"}
    if role not in ("ingress", "egress"):
        return role if target == "DROP" and not matches else None
    if target.endswith("-sg-fallback"):
        return role
    if target != "DROP":
        return None
    if matches == {"--state": "INVALID"}:
        return "invalid"
    return "server" if role == "egress" and matches in _SERVERS else None


def _iptables(program: str, chain: str, run: Run) -> Counted:
    listing = run([program, "-w", "1", "-v", "-S", chain])
    for before, packets, after in re.findall(r"^-A \S+(.*) -c (\d+) \d+(.*)$", listing, re.M):
        yield int(packets), before + after


class _Ebtables:
    """Under nft even the listing of one chain writes it again, so there the tables are saved."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_nft: bool | None = None
        self._saved = ""

    def rules(self, chain: str) -> Counted:
        if self._is_nft is None:
            self._is_nft = "nf_tables" in self._run(["ebtables", "-V"])
            self._saved = self._run(["ebtables-nft-save", "-c"]) if self._is_nft else ""
        if self._is_nft:
            pattern = rf"^\[(\d+):\d+\] -A {re.escape(chain)} (.*)$"
            yield from ((int(n), rule) for n, rule in re.findall(pattern, self._saved, re.M))
        else:
            listing = self._run(["ebtables", "-t", "nat", "--concurrent", "-L", chain, "--Lc"])
            found = re.findall(r"^(-.*?) *, pcnt = (\d+)", listing, re.M)
            yield from ((int(packets), rule) for rule, packets in found)
