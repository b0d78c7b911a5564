"""Neutron's security group agent: whether we know its steps, and how to call them if we do not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from scanner.neutron.common.fingerprint import fingerprint
from scanner.neutron.common.interfaces import GroupAgent

_SG_AGENT_STEPS = (
    "setup_port_filters",
    "prepare_devices_filter",
    "refresh_firewall",
    "_apply_port_filter",
    "_get_trusted_devices",
)
_KNOWN_SG_AGENTS = {4289740638, 2182020496}  # Neutron 20 to 28, and 29


def is_known_sg_agent(sg_agent: GroupAgent) -> bool:
    return fingerprint(sg_agent, _SG_AGENT_STEPS) in _KNOWN_SG_AGENTS


@contextlib.contextmanager
def keeping_refilters(sg_agent: GroupAgent) -> Iterator[None]:
    """Neutron forgets which devices need a refilter before it asks for their groups."""
    refilters = sg_agent.devices_to_refilter
    try:
        yield
    except Exception:
        sg_agent.devices_to_refilter |= refilters
        raise
