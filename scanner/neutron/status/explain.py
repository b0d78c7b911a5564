"""Answers "why does this VM have no network?" in one sentence. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scanner.neutron.pipeline.backlog import Waiting
from scanner.neutron.pipeline.steps import Port
from scanner.neutron.status.checks.finding import Fails, Finding

PATIENCE = 10.0  # seconds; a shorter wait is the agent's ordinary work


class Verdict(NamedTuple):
    state: str
    why: str | None = None
    is_hosts_fault: bool = False  # and not the doing of the guest, or of the cloud


def explain(
    port: Port | None,
    waiting: Waiting | None,
    findings: Sequence[Finding],
    is_held: bool,
    why_unbound: str | None,
) -> Verdict:
    """`findings` are those that affect the device, and `is_held` that the catch-up waits.

    `waiting` is None for a wait that costs the port nothing.
    """
    if waiting and (failure := waiting.failure):
        retry = f"it is tried again in {waiting.retry_in:.0f} s, or once its port is updated"
        if failure.parked:
            return Verdict(
                "parked", f"it is parked after this error: {failure.error}; {retry}", True
            )
        return Verdict("retrying", f"its set-up has failed: {failure.error}; {retry}", True)
    if why := _first(findings, Fails.HOST):
        return Verdict(
            "damaged", why + "; a lost update of its port waits for that" * is_held, True
        )
    if waiting:
        is_late = waiting.seconds >= PATIENCE
        if is_late or not (port and port.reported):
            why = f"it has waited {waiting.seconds:.0f} s for {waiting.what}"
            return Verdict("waiting", why, is_late)
    if why_unbound or not port:
        return Verdict("unbound", why_unbound)
    if not port.details["admin_state_up"]:
        return Verdict(
            "disabled", "its port is disabled; to undo that: openstack port set --enable"
        )
    if why := _first(findings, Fails.PORT):
        return Verdict("impaired", why)
    return Verdict("active")


def _first(findings: Sequence[Finding], fails: Fails) -> str:
    first, *more = [finding.what for finding in findings if finding.fails is fails] or [""]
    return f"{first} (and {len(more)} more)" if more else first
