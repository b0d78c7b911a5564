"""Checks that the kernel's tables have room."""

from __future__ import annotations

from collections.abc import Iterator

from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Fails, Finding

# A table that is full hovers just under its limit, as entries expire.
_FULL, _NEARLY_FULL = 0.98, 0.9


def connections(facts: Facts) -> Iterator[Finding]:
    count, limit = (
        facts.kernel.number(f"/proc/sys/net/netfilter/nf_conntrack_{name}")
        for name in ("count", "max")
    )
    # A macvtap's frames pass by the table.
    if facts.manager and count and limit and count >= _NEARLY_FULL * limit:
        subject, advice = "the connection table", "raise net.netfilter.nf_conntrack_max"
        if count >= _FULL * limit:
            what = f"{subject} is full at {limit} entries, so new connections are dropped"
            filtered = [tap for segment in facts.segments for tap in segment.filtered]
            yield Finding(subject, f"{what}; {advice}", filtered)
        else:
            what = f"{subject} has over {_NEARLY_FULL:.0%} of its {limit} entries; {advice}"
            yield Finding(subject, what, (), Fails.NOTHING)


def neighbours(facts: Facts) -> Iterator[Finding]:
    """The count has the permanent entries too, so only an overflow shows that a table is full."""
    for table in facts.kernel.queries.neighbour_tables() if facts.manager else ():
        if facts.overflows.is_recent(table) and table.entries >= _NEARLY_FULL * table.limit:
            subject = f"the {table.family} neighbour table"
            what = (
                f"{subject} has overflowed its {table.limit} entries, so tunnels and routers "
                f"lose packets; raise net.{table.family}.neigh.default.gc_thresh3"
            )
            is_ipv6 = table.family == "ipv6"
            tunnels = (s for s in facts.segments if s.local_ip and (":" in s.local_ip) == is_ipv6)
            yield Finding(subject, what, [tap for segment in tunnels for tap in segment.taps])
