"""Makes an update that iptables refuses leave the firewall's memory as it was.

Neutron changes its memory first. After a failure, a retry would find no rule revoked and cut no
connection, and a rule that iptables refuses would fail every later update and repair.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from scanner.neutron.common.interfaces import Firewall


def roll_back_failed_updates(firewall: Firewall) -> None:
    firewall.defer_apply = partial(_all_or_nothing, firewall)


@contextlib.contextmanager
def _all_or_nothing(firewall: Firewall) -> Iterator[None]:
    restore = _save(firewall)
    firewall.filter_defer_apply_on()
    try:
        yield
    finally:
        try:
            firewall.filter_defer_apply_off()
        except Exception:
            restore()
            raise


def _save(firewall: Firewall) -> Callable[[], None]:
    iptables = firewall.iptables
    shared: list[dict[str, Any]] = [
        firewall.filtered_ports,
        firewall.unfiltered_ports,
        firewall.sg_rules,
    ]
    copies = [dict(each) for each in shared]
    members, trusted = dict(firewall.sg_members), list(firewall.trusted_ports)
    tables = [
        (table, list(table.rules), set(table.chains))
        for family in (iptables.ipv4, iptables.ipv6)
        for name, table in family.items()
        if name != "mangle"  # it is QoS's
    ]

    def restore() -> None:
        for each, copy in zip(shared, copies):  # in place, as the conntrack manager holds them too
            each.clear()
            each.update(copy)
        firewall.sg_members.update(members)  # a new group stays, so that its ipset is cleared up
        firewall.trusted_ports = trusted
        for table, rules, chains in tables:
            table.rules, table.chains = rules, chains
        iptables.iptables_apply_deferred = False

    return restore
