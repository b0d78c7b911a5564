"""Has Neutron's QoS extension do again what it does only once: apply a policy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_HOOKS = {"ingress": "root", "egress": "ingress"}  # what comes into a guest goes out of its tap


class Policies:
    def __init__(self, loop: Any) -> None:
        self._loop = loop

    def lock(self) -> Any:
        """The extension's own, so that a change from the server is applied before or after."""
        from oslo_concurrency import lockutils

        return lockutils.internal_lock("qos-port")

    def known(self) -> dict[str, Any]:
        return dict(self._extension.policy_map.known_policies) if self._is_loaded else {}

    def of(self, details: Mapping[str, Any]) -> Any:
        """Return the policy that was last applied to a port, if any."""
        return self._extension.policy_map.get_port_policy(details) if self._is_loaded else None

    def update(self, old: Any, new: Any) -> None:
        """Apply the server's version of a policy, unless a message has replaced `old` since."""
        with self.lock():
            if self._extension.policy_map.get_policy(new.id) is old:
                self._extension._process_update_policy(new)

    def limits(self) -> dict[str, list[str]]:
        """By device, return where it needs a qdisc. The caller holds the lock."""
        limits: dict[str, list[str]] = {}
        for port, rule in self._bandwidth_limits():
            limits.setdefault(port["device"], []).append(_HOOKS[rule.direction])
        return limits

    def set_limit_again(self, device: str, hook: str) -> None:
        """The caller holds the lock."""
        for port, rule in self._bandwidth_limits():
            if (port["device"], _HOOKS[rule.direction]) == (device, hook):
                self._extension.qos_driver.create_bandwidth_limit(port, rule)

    def forget(self, details: Mapping[str, Any]) -> None:
        """It notes a port's policy before it applies it, so a retry would find nothing to do."""
        if self._is_loaded:
            with self.lock():
                self._extension.policy_map.clean_by_port(details)

    def _bandwidth_limits(self) -> Iterator[tuple[Any, Any]]:
        for policy in self.known().values():
            limits = [rule for rule in policy.rules if rule.rule_type == "bandwidth_limit"]
            for port in self._extension.policy_map.get_ports(policy):
                yield from (
                    (port, r) for r in limits if r.max_kbps and r.should_apply_to_port(port)
                )

    @property
    def _is_loaded(self) -> bool:
        return "qos" in self._loop.ext_manager.names()

    @property
    def _extension(self) -> Any:
        return self._loop.ext_manager["qos"].obj
