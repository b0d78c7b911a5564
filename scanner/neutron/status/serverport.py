"""What the server has for one port, and why that is not this host's. No I/O."""

from __future__ import annotations

from typing import Any, NamedTuple

from scanner.neutron.common.interfaces import Record
from scanner.neutron.status import grants
from scanner.neutron.status.grants import Grants


class ServerPort(NamedTuple):
    id: str
    status: str
    agents_host: str  # the name that this agent goes by
    host: str  # of its active binding; empty if it has none
    vif_type: str
    is_migrating_here: bool
    is_guests: bool
    grants: Grants | None = None

    @property
    def is_bound_here(self) -> bool:
        return self.host == self.agents_host and self.vif_type not in ("binding_failed", "unbound")

    def why_not_here(self) -> str | None:
        here = self.agents_host
        if self.is_bound_here:
            return None
        if self.is_migrating_here:
            return (
                f"it is migrating from {self.host} to this host, {here}, and is not active here yet"
            )
        if self.vif_type == "binding_failed":
            advice = "see that host's mappings and the server's log, and then bind it again"
            return (
                f"its binding to {self.host} has failed, and this agent's host is {here}; {advice}"
            )
        if not self.host or self.vif_type == "unbound":
            return f"its port is bound to no host; this agent's host is {here}"
        return f"its port is bound to the host {self.host}, and this agent's host is {here}"


def from_object(port: Any, here: str) -> ServerPort:
    """`port` is what `bulk_pull` returns."""
    bindings = port.bindings or ()
    active = next((binding for binding in bindings if binding.status == "ACTIVE"), None)
    targets = [(binding.profile or {}).get("migrating_to") for binding in bindings]
    targets += [binding.host for binding in bindings if binding is not active]
    host = active.host if active else ""
    return ServerPort(
        id=port.id,
        status=port.status,
        agents_host=here,
        host=host,
        vif_type=getattr(active, "vif_type", ""),
        is_migrating_here=here in targets and host != here,
        is_guests=port.device_owner.startswith("compute:"),
        grants=grants.of_object(port),
    )


def from_record(record: Record, here: str) -> ServerPort | None:
    """The firewall's record of a port has its active binding, as of its last update."""
    if "binding:vif_type" not in record:
        return None
    host, profile = record.get("binding:host_id") or "", record.get("binding:profile") or {}
    return ServerPort(
        id=record["id"],
        status=record["status"],
        agents_host=here,
        host=host,
        vif_type=record["binding:vif_type"],
        is_migrating_here=profile.get("migrating_to") == here != host,
        is_guests=record["device_owner"].startswith("compute:"),
    )
