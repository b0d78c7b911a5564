"""The status of Neutron's agents, for node_exporter's textfile collector.

The lines are written here, since a Neutron host need not have prometheus-client.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from scanner.control import Message

_STATES = "active", "waiting", "retrying", "parked", "damaged", "impaired", "disabled", "unbound"
FAMILIES = {
    "up": ("gauge", "Whether an agent has run here, and each one answers."),
    "info": ("gauge", "The version of l2-scanner."),
    "sound": ("gauge", "Whether status --check passes."),
    "stuck": ("gauge", "Whether a step or a call has taken over 30 s."),
    "server_answers": ("gauge", "Whether Neutron's server answers."),
    "repair_enabled": ("gauge", "Whether repair is on."),
    "ports": ("gauge", "Taps, by state."),
    "waiting_ports": ("gauge", "Taps with work to be done."),
    "longest_wait_seconds": ("gauge", "The longest wait of those."),
    "differences": ("gauge", "What is wrong with the host now."),
    "notices": ("gauge", "What status shows, and does not count as wrong."),
    "repairs_total": ("counter", "Repairs since the agent started, by kind."),
    "catch_ups_total": ("counter", "Catch-ups after a reconnect to RabbitMQ."),
    "time_to_active_seconds": ("histogram", "From a new tap until the server had our report."),
}
_Sample = tuple[str, str, Mapping[str, str], float]  # family, suffix, labels, value


def render(agents: list[Message], stopped: int) -> str:
    samples: list[_Sample] = [("up", "", {}, not stopped)]
    for agent in agents:
        who = {"agent": agent["agent"], "host": agent["host"]}
        samples += [(f, suffix, {**who, **more}, n) for f, suffix, more, n in _samples(agent)]
    lines = []
    for family, (kind, text) in FAMILIES.items():
        name = f"l2_scanner_{family}"
        if own := [sample for sample in samples if sample[0] == family]:
            lines += [f"# HELP {name} {text}", f"# TYPE {name} {kind}"]
        for _, suffix, labels, value in own:
            pairs = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in labels.items())
            lines.append(f"{name}{suffix}{f'{{{pairs}}}' if pairs else ''} {value + 0}")
    return "\n".join([*lines, ""])


def _samples(agent: Message) -> Iterator[_Sample]:
    yield "info", "", {"version": agent["version"]}, 1
    for family, value in (
        ("sound", not agent["why"]),
        ("stuck", bool(agent["stuck"])),
        ("server_answers", not agent["server"]["why"]),
        ("repair_enabled", agent["repair"]),
        ("waiting_ports", sum(agent["waiting"].values())),
        ("longest_wait_seconds", agent["longest_wait"]),
        ("differences", len(agent["differences"])),
        ("notices", len(agent.get("notices", ()))),
        ("catch_ups_total", agent["catch_ups"]),
    ):
        yield family, "", {}, value
    for state in _STATES:
        yield "ports", "", {"state": state}, agent["states"].get(state, 0)
    for kind, count in agent["repairs"].items():
        yield "repairs_total", "", {"kind": kind}, count
    times = agent["time_to_active"]
    for limit, count in times["buckets"].items():
        yield "time_to_active_seconds", "_bucket", {"le": limit}, count
    yield "time_to_active_seconds", "_sum", {}, times["sum"]
    yield "time_to_active_seconds", "_count", {}, times["buckets"]["+Inf"]
