"""Finds the text of a rule that the kernel names by its handle. It only reads."""

from __future__ import annotations

import contextlib
import re

from scanner.cli.trace import programs
from scanner.netlink.traces import Place, Traces

# Any other name could be taken for a flag, or for a second command to nft.
_PLAIN_NAME = re.compile(r"\w[\w./-]*", re.ASCII)
_IPTABLES = {"ip": "iptables", "ip6": "ip6tables"}
_IPTABLES_TABLES = "raw", "mangle", "nat", "filter", "security"
_EBTABLES_TABLES = "broute", "nat", "filter"


class Rulebook:
    """nft cannot show the matches of iptables and ebtables, and those show no handles.

    So their rules are paired with the kernel's handles by their order.
    """

    def __init__(self, traces: Traces, nft: programs.Nft) -> None:
        self._traces = traces
        self._nft = nft
        self._generation: int | None = None
        self._chains: dict[Place, dict[int, str]] = {}

    def refresh(self) -> None:
        """Forget what was read if a table has changed, since a replaced rule keeps its handle."""
        if (generation := self._traces.generation()) != self._generation:
            self._generation, self._chains = generation, {}

    def text(self, place: Place) -> str | None:
        chain = place._replace(handle=None)
        if place.handle and chain not in self._chains:
            self._chains[chain] = self._read(chain)
        return self._chains[chain].get(place.handle) if place.handle else None

    def _read(self, chain: Place) -> dict[int, str]:
        if not (_PLAIN_NAME.fullmatch(chain.table) and _PLAIN_NAME.fullmatch(chain.chain)):
            return {}
        with contextlib.suppress(RuntimeError, OSError):
            for _ in range(3):  # the chain may change between the two
                handles, rules = self._traces.handles(chain), _as_written(chain)
                if handles == self._traces.handles(chain):
                    # ebtables keeps the policy of a user's chain as one more rule.
                    extra = len(rules) - len(handles)
                    if extra == 0 or (extra == 1 and chain.family == "bridge"):
                        return dict(zip(handles, rules))
                    break
        with contextlib.suppress(RuntimeError):
            listing = self._nft.run(f"list chain {' '.join(chain[:3])}", for_people=True)
            found = re.findall(r"^\t\t(.*?) # handle (\d+)$", listing, re.M | re.S)
            return {int(handle): text.rpartition("\n\t\t")[2] for text, handle in found}
        return {}


def _as_written(place: Place) -> list[str]:
    """Return the chain's rules as iptables or ebtables shows them, if the table is theirs."""
    family, table, chain, _ = place
    if family in _IPTABLES and table in _IPTABLES_TABLES:
        listing = programs.run([_IPTABLES[family], "-w", "1", "-t", table, "-S", chain])
        return [rule.strip() for rule in listing.split(f"\n-A {chain}")[1:]]
    if family == "bridge" and table in _EBTABLES_TABLES:
        saved = programs.run(["ebtables-nft-save"])  # a listing would write
        saved = saved.partition(f"*{table}\n")[2].partition("\n*")[0]
        name = re.escape(chain)
        policy = re.findall(rf"^:{name} (\w+)", saved, re.M)
        rules = re.findall(rf"^-A {name} (.*?) *$", saved, re.M)
        return [*rules, *(f"-j {verdict}" for verdict in policy)]
    return []
