"""Tells when a link that the agent's config names has come, so that parked devices are tried."""

from __future__ import annotations

from collections.abc import Mapping

from scanner.core.link import Link
from scanner.neutron.common.interfaces import BridgeManager, StockManager


class UplinkArrivals:
    """Not just any link: our own failed attempts make some, and containers make many."""

    def __init__(self, manager: StockManager, bridge_manager: BridgeManager | None) -> None:
        self.names = set(manager.interface_mappings.values())
        if bridge_manager:
            self.names.update(bridge_manager.bridge_mappings.values())
            self.names.update(
                filter(None, [getattr(bridge_manager, "local_int", None)])
            )  # with VXLAN
        self._seen: set[tuple[int, bool]] | None = None

    def has_one_come(self, links: Mapping[str, Link]) -> bool:
        """`links` are those of `names` that exist. One that is set up counts as well."""
        now = {(link.ifindex, is_up) for link in links.values() for is_up in (False, link.up)}
        before, self._seen = self._seen, now
        return before is not None and bool(now - before)
