"""Answers "why does this VM have no network?" in one sentence. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scanner.neutron.host.state import Difference
from scanner.neutron.pipeline.backlog import Waiting
from scanner.neutron.pipeline.steps import Port

PATIENCE = 10.0  # seconds; a shorter wait is the agent's ordinary work


class Verdict(NamedTuple):
    state: str
    why: str | None = None
    is_hosts_fault: bool = False  # and not something that the cloud has asked for


def explain(
    port: Port | None, waiting: Waiting | None, differences: Sequence[Difference], is_held: bool
) -> Verdict:
    """`differences` are those that affect the device, and `is_held` that the catch-up waits."""
    if waiting and (failure := waiting.failure):
        retry = f"it is tried again in {waiting.retry_in:.0f} s, or once its port is updated"
        if failure.parked:
            return Verdict(
                "parked", f"it is parked after this error: {failure.error}; {retry}", True
            )
        return Verdict("retrying", f"its set-up has failed: {failure.error}; {retry}", True)
    if differences:
        more = f" (and {len(differences) - 1} more)" * (len(differences) > 1)
        why = f"{differences[0]}{more}" + "; a lost update of its port waits for that" * is_held
        return Verdict("damaged", why, True)
    if waiting:
        is_late = waiting.seconds >= PATIENCE
        if is_late or not (port and port.reported):
            why = f"it has waited {waiting.seconds:.0f} s for {waiting.what}"
            return Verdict("waiting", why, is_late)
    if port is None:
        advice = "see the port's binding_host_id and binding_vif_type"
        return Verdict("unbound", f"the server has bound no port for it to this host; {advice}")
    if port.is_given_up:
        return Verdict("unbound", "the server has deleted its port, or bound it to another host")
    if not port.details["admin_state_up"]:
        return Verdict(
            "disabled", "its port is disabled; to undo that: openstack port set --enable"
        )
    return Verdict("active")
