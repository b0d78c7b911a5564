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
        self, kind: str, field: str, values: Collection[str]
    ) -> Generator[Call, Any, list[Any]]:
        """Return Neutron's objects of that `kind` whose `field` has one of `values`."""
        wanted, found = sorted(values), []
        for start in range(0, len(wanted), _AT_A_TIME):
            part = {field: wanted[start : start + _AT_A_TIME]}
            call = functools.partial(self._rpc.bulk_pull, self._loop.context, kind, part)
            found += yield Call(f"reading the server's {kind} objects", call)
        return found

    @functools.cached_property
    def _rpc(self) -> Any:
        from neutron import objects
        from neutron.api.rpc.handlers import resources_rpc

        objects.register_objects()  # the answers hold kinds that this agent has never imported
        return _PullApi(resources_rpc.ResourcesPullRpcApi().client)


class _PullApi:
    """As Neutron's, but it leaves out the ports' DHCP options.

    A server 21 sends those in a version that an agent 20 cannot read.
    """

    def __init__(self, client: Any) -> None:
        self._client = client

    def bulk_pull(self, context: object, kind: str, filters: dict[str, Any]) -> list[Any]:
        from neutron.api.rpc.callbacks import resources

        resource = resources.get_resource_cls(kind)
        asked = {"resource_type": kind, "version": resource.VERSION, "filter_kwargs": filters}
        primitives = self._client.prepare().call(context, "bulk_pull", **asked)
        for primitive in primitives:
            primitive["versioned_object.data"].pop("dhcp_options", None)
        return [resource.clean_obj_from_primitive(primitive) for primitive in primitives]


def is_bound_here(port: Any) -> bool:
    return any(b.host == this_host() and b.status == "ACTIVE" for b in port.bindings or ())
