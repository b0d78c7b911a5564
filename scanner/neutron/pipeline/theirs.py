"""For an agent whose steps are not the ones that we know.

A subclass may override one, or a release or a distribution may have changed one. Then we call
those steps, with each batch whole, in place of our own.
"""

from __future__ import annotations

import contextlib
import inspect
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from scanner.core.diff import DeviceInfo
from scanner.neutron.pipeline.jobs import ServerError

_LOOP_STEPS = (
    "process_network_devices",
    "treat_devices_added_updated",
    "_process_device_if_exists",
    "treat_devices_removed",
)
_SG_AGENT_STEPS = (
    "setup_port_filters",
    "prepare_devices_filter",
    "refresh_firewall",
    "_apply_port_filter",
)


def is_known_loop(loop: Any) -> bool:
    return _fingerprint(loop, _LOOP_STEPS) == 1180529995  # Neutron 20 to 29


def is_known_sg_agent(sg_agent: Any) -> bool:
    return _fingerprint(sg_agent, _SG_AGENT_STEPS) == 106801160  # the same


def process(loop: Any, scan: Mapping[str, Any], **devices: set[Any]) -> None:
    """Give the loop's own steps some of the `added`, `updated` and `removed` of `scan`."""
    info = DeviceInfo(scan, **{"added": set(), "updated": set(), "removed": set(), **devices})
    with keeping_refilters(loop.sg_agent):
        wants_sync = loop.process_network_devices(info)
    if wants_sync:
        raise ServerError("see the error in the agent's log")


@contextlib.contextmanager
def keeping_refilters(sg_agent: Any) -> Iterator[None]:
    """Neutron forgets which devices need a refilter before it asks for their groups."""
    refilters = sg_agent.devices_to_refilter
    try:
        yield
    except Exception:
        sg_agent.devices_to_refilter |= refilters
        raise


def _fingerprint(instance: Any, methods: tuple[str, ...]) -> int:
    """Sum up the names that `methods` use, in each class that has them but ours."""
    owners = [c for c in type(instance).__mro__ if not c.__module__.startswith("scanner.")]
    names: list[str] = []
    for method in methods:
        found = (vars(owner)[method] for owner in (instance, *owners) if method in vars(owner))
        for function in dict.fromkeys(map(inspect.unwrap, found)):
            names += sorted(getattr(getattr(function, "__code__", None), "co_names", ())) or ["?"]
    return zlib.crc32(" ".join(names).encode())
