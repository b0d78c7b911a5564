"""Makes the time of a firewall update grow with the host's ports, and not with their square.

Each update takes every port's chains out of the firewall's memory and puts them in again. Neutron
goes through all rules for each chain that it takes out, which lasts half a minute at 1,000 ports.
"""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping

from scanner.neutron.common.interfaces import Firewall, IptablesTable, Record

_TARGET = re.compile(r"-j (\S+)")


def remove_chains_in_one_pass(firewall: Firewall) -> None:
    stock = firewall._remove_chains_apply
    families = firewall.iptables.ipv4, firewall.iptables.ipv6

    def remove(filtered: Mapping[str, Record], unfiltered: Mapping[str, Record]) -> None:
        with contextlib.ExitStack() as tables:
            for family in families:
                tables.enter_context(_removing_rules_last(family["filter"]))
            # In the order of their adding, so that a search for a zone's rule ends at the first.
            stock({device: filtered[device] for device in sorted(filtered)}, {})
        stock({}, unfiltered)  # it searches the filter table, which is short by now

    firewall._remove_chains_apply = remove


@contextlib.contextmanager
def _removing_rules_last(table: IptablesTable) -> Iterator[None]:
    """Let Neutron remove only the chains' names. Then drop their rules, and the jumps to them."""
    before = set(table.chains)
    names_only = copy.copy(table)  # it shares the set of chains
    names_only.rules = []
    table.remove_chain = names_only.remove_chain
    try:
        yield
    finally:
        del table.remove_chain
        gone = before - table.chains
        targets = {f"{table.wrap_name}-{chain}" for chain in gone}
        table.rules = [
            rule
            for rule in table.rules
            if rule.chain not in gone and targets.isdisjoint(_TARGET.findall(rule.rule))
        ]
