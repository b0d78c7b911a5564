"""Has Neutron's QoS extension do again what it does only once: fetch a policy, and apply it."""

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
        if not self._is_loaded:
            return []
        by_policy = self._extension.policy_map.qos_policy_ports.copy()
        self._doubted = set(by_policy)
        return [[port["device"] for port in ports.copy().values()] for ports in by_policy.values()]

    def refresh(self, details: Mapping[str, Any]) -> None:
        """If a port's policy is in doubt, apply the server's version to all of its ports."""
        if not self._doubted:
            return
        policy = self._extension.policy_map.get_port_policy(details)
        if policy and policy.id in self._doubted:
            from neutron.api.rpc.handlers.resources_rpc import ResourceNotFound

            with _lock(), contextlib.suppress(ResourceNotFound):
                pull = self._extension.resource_rpc.pull
                fresh = pull(self._loop.context, policy.obj_name(), policy.id)
                self._extension._process_update_policy(fresh)
            self._doubted.discard(policy.id)

    def forget(self, details: Mapping[str, Any]) -> None:
        """It notes a port's policy before it applies it, so a retry would find nothing to do."""
        if self._is_loaded:
            with _lock():
                self._extension.policy_map.clean_by_port(details)

    @property
    def _is_loaded(self) -> bool:
        return "qos" in self._loop.ext_manager.names()

    @property
    def _extension(self) -> Any:
        return self._loop.ext_manager["qos"].obj


def _lock() -> Any:
    """The extension's own, so that a change from the server is applied before or after."""
    from oslo_concurrency import lockutils

    return lockutils.lock("qos-port")
