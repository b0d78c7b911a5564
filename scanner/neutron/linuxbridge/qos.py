"""Has Neutron's QoS extension ask again for its policies, which it otherwise fetches only once."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any


class Policies:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._doubted: set[str] = set()

    def doubt_all(self) -> list[list[Any]]:
        """Return the devices of each policy. An update of one of them will `refresh` it."""
        if "qos" not in self._loop.ext_manager.names():
            return []
        by_policy = self._extension.policy_map.qos_policy_ports.copy()
        self._doubted = set(by_policy)
        return [[port["device"] for port in ports.copy().values()] for ports in by_policy.values()]

    def refresh(self, details: Mapping[str, Any]) -> None:
        """If a port's policy is in doubt, apply the server's version to all of its ports."""
        policy = self._doubted and self._extension.policy_map.get_port_policy(details)
        if policy and policy.id in self._doubted:
            from neutron.api.rpc.handlers.resources_rpc import ResourceNotFound
            from oslo_concurrency import lockutils

            # The extension's own lock, so that a change that comes meanwhile is applied last.
            with lockutils.lock("qos-port"), contextlib.suppress(ResourceNotFound):
                pull = self._extension.resource_rpc.pull
                fresh = pull(self._loop.context, policy.obj_name(), policy.id)
                self._extension._process_update_policy(fresh)
            self._doubted.discard(policy.id)

    @property
    def _extension(self) -> Any:
        return self._loop.ext_manager["qos"].obj
