"""Keeps QoS from applying all of iptables for each port.

Its driver shares the firewall's iptables manager, and applies every table whenever it sets or
clears a port's DSCP marks. It clears them for each port, even one that never had any.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from scanner.neutron.common.interfaces import Iptables


class MarksOnly:
    """Stands in for that manager. It applies only the table of marks, and only if that changed."""

    def __init__(self, manager: Iptables) -> None:
        self._manager = manager
        self._applied: object = None  # a new agent cannot know what the kernel has

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    @contextlib.contextmanager
    def defer_apply(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._apply()

    def _apply(self) -> None:
        ipv4, ipv6 = self._manager.ipv4["mangle"], self._manager.ipv6["mangle"]
        wanted = [(list(table.rules), set(table.chains)) for table in (ipv4, ipv6)]
        if wanted != self._applied:
            self._applied, narrow = None, copy.copy(self._manager)
            narrow.ipv4, narrow.ipv6 = {"mangle": ipv4}, {"mangle": ipv6}
            vars(narrow).pop("_apply", None)  # that wrapper would apply the original
            narrow._apply()
            self._applied = wanted
