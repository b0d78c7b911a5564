"""Tells when a link that the agent's config names has come, so that parked devices are tried."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from scanner.core.link import Link


class Uplinks:
    """Not just any link: our own failed attempts make some, and containers make many."""

    def __init__(self, manager: Any) -> None:
        self.names: set[str] = {
            *manager.interface_mappings.values(),
            *getattr(manager, "bridge_mappings", {}).values(),  # macvtap has neither of these
            *filter(None, [getattr(manager, "local_int", None)]),
        }
        self._seen: set[tuple[int, bool]] | None = None

    def has_one_come(self, links: Mapping[str, Link]) -> bool:
        """`links` are those of `names` that exist. One that is set up counts as well."""
        now = {(link.ifindex, is_up) for link in links.values() for is_up in (False, link.up)}
        before, self._seen = self._seen, now
        return before is not None and bool(now - before)
