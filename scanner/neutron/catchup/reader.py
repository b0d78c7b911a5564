"""Calls that only read from the server. Fetching a port's details would set it to BUILD."""

from __future__ import annotations

import functools
from collections.abc import Collection, Generator
from typing import Any

from scanner.neutron.common.interfaces import Loop
from scanner.neutron.common.jobs import Call
from scanner.neutron.pipeline.steps import this_host

_AT_A_TIME = 50


class Reader:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def pull(
        self, kind: str, field: str, values: Collection[str], **filters: Any
    ) -> Generator[Call, Any, list[Any]]:
        """Return Neutron's objects of that `kind` whose `field` has one of `values`."""
        wanted, found = sorted(values), []
        for start in range(0, len(wanted), _AT_A_TIME):
            part = {field: wanted[start : start + _AT_A_TIME], **filters}
            call = functools.partial(self._rpc.bulk_pull, self._loop.context, kind, part)
            found += yield Call(f"reading the server's {kind} objects", call)
        return found

    @functools.cached_property
    def _rpc(self) -> Any:
        from neutron import objects
        from neutron.api.rpc.handlers import resources_rpc

        objects.register_objects()  # the answers hold kinds that this agent has never imported
        return resources_rpc.ResourcesPullRpcApi()


def is_bound_here(port: Any) -> bool:
    return any(b.host == this_host() and b.status == "ACTIVE" for b in port.bindings or ())
