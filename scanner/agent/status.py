"""Answers "why is this port not plugged?". No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from scanner.agent.decide import State
from scanner.agent.port import Port
from scanner.core.retry import Failure

STATES = ("plugged", "waiting", "retrying", "failed", "down", "unbound")


def port_rows(
    states: Mapping[str, State],
    ports: Mapping[str, Port],
    failures: Mapping[str, Failure],
    now: float,
) -> list[dict[str, Any]]:
    """Return one row for each port, and for each device that has none."""
    rows = []
    for device in sorted(states.keys() | ports.keys()):
        state, failure = states.get(device, State()), failures.get(device)
        port = ports.get(device) or state.port
        word, why = _explain(state, port, failure, now)
        rows.append(
            {
                "device": device,
                "port_id": port and port.id,
                "ifindex": state.ifindex,
                "plugged": state.plugged,
                "state": word,
                "why": why,
                "attempts": failure.attempts if failure else 0,
            }
        )
    return rows


def _explain(
    state: State, port: Port | None, failure: Failure | None, now: float
) -> tuple[str, str | None]:
    if failure:
        tries = f"attempt {failure.attempts}, next in {max(0.0, failure.retry_at - now):.0f} s"
        return "failed" if failure.parked else "retrying", f"{failure.error} ({tries})"
    if state.plugged:
        return "plugged", None
    if state.failed:
        return "failed", "it ran out of attempts"
    if port is None:
        return "unbound", "no port that is bound to this host names this device"
    if port.other_back_end:
        return "unbound", f"another back end has bound it ({port.other_back_end})"
    if not port.admin_state_up:
        return "down", "admin_state_up is false"
    if port == state.port and state.stamp is None:
        return "waiting", "its device does not exist"
    if port == state.port and port.hypervisor_attaches and not state.attached:
        return "waiting", f"the hypervisor has not attached its device to {port.bridge}"
    return "waiting", "it is next in line to be wired"
