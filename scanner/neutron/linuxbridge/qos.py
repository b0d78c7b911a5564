"""Has Neutron's QoS extension apply a policy before a port is reported, and again after damage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from scanner.neutron.common.interfaces import Details, Loop, QosExtension, QosPolicy, QosRule
from scanner.neutron.linuxbridge.marks import MarksOnly

_HOOKS = {"ingress": "root", "egress": "ingress"}  # what comes into a guest goes out of its tap


def policy_id_of(details: Details) -> str | None:
    """Return the policy that counts for a port: its own, or else its network's."""
    return details.get("qos_policy_id") or network_policy_id_of(details)


def network_policy_id_of(details: Details) -> str | None:
    """Older releases call the field `network_qos_policy_id`."""
    return details.get("qos_network_policy_id") or details.get("network_qos_policy_id")


class Policies:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # For each policy that is being pulled: its last update.
        self._pushed: dict[str, QosPolicy | None] = {}

    def begin(self) -> None:
        """Take on a new extension."""
        if not self._is_loaded:
            return
        extension, driver = self._extension, self._extension.qos_driver
        take_update = extension._process_update_policy

        def note_update(policy: QosPolicy) -> None:
            if policy.id in self._pushed:  # the extension ignores a policy that it does not know
                self._pushed[policy.id] = policy
            take_update(policy)

        extension._process_update_policy = note_update
        if getattr(driver, "iptables_manager", None):
            driver.iptables_manager = MarksOnly(driver.iptables_manager)

    def is_wanted_by(self, details: Details) -> bool:
        return bool(policy_id_of(details)) and self._is_loaded

    def is_known(self, policy_id: str) -> bool:
        return self._extension.policy_map.get_policy(policy_id) is not None

    def pull(self, policy_id: str) -> Any:
        """The extension would ask under its lock, for which every other port waits. Any thread."""
        self._pushed[policy_id] = None
        return self._extension.resource_rpc.pull(self._loop.context, "QosPolicy", policy_id)

    def apply(self, details: Details, pulled: QosPolicy | None) -> None:
        """Set a port's limits. `pulled` is its policy, if the extension did not know that."""
        if pulled is not None:
            with self.lock():
                latest = self._pushed.pop(pulled.id, None) or pulled
                self._extension.policy_map.update_policy(latest)
        try:
            self._extension.handle_port(self._loop.context, details)
        except Exception:
            self.forget(details)
            raise

    def lock(self) -> Any:
        """The extension's own, so that a change from the server is applied before or after."""
        from oslo_concurrency import lockutils

        return lockutils.internal_lock("qos-port")

    def known(self) -> dict[str, QosPolicy]:
        return dict(self._extension.policy_map.known_policies) if self._is_loaded else {}

    def of(self, details: Details) -> QosPolicy | None:
        """Return the policy that was last applied to a port, if any."""
        return self._extension.policy_map.get_port_policy(details) if self._is_loaded else None

    def update(self, old: QosPolicy, new: QosPolicy) -> None:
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

    def forget(self, details: Details) -> None:
        """It notes a port's policy before it applies it, so a retry would find nothing to do."""
        if self._is_loaded:
            with self.lock():
                self._extension.policy_map.clean_by_port(details)

    def _bandwidth_limits(self) -> Iterator[tuple[Details, QosRule]]:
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
    def _extension(self) -> QosExtension:
        return cast(QosExtension, self._loop.ext_manager["qos"].obj)
