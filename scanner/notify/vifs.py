"""At which step each of a server's ports gets its plugged event."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from scanner.core.errors import ConfigError

_BIND_TIME_VNIC_TYPES = ("direct-physical", "remote-managed")


class Split(NamedTuple):
    bind_time: list[str]  # wait for these around the binding
    plug_time: list[str]  # and for these around the plugging


def split_vifs(vifs: Iterable[Mapping[str, Any]], same_host: bool = False) -> Split:
    """Sort the port ids of Nova's `network_info` by when their event comes.

    This is for the revert of a resize or a cold migration. `same_host` says that the server
    is moving to the host it is on.
    """
    split = Split([], [])
    for number, vif in enumerate(vifs, 1):
        if not isinstance(vif, Mapping) or not vif.get("id"):
            raise ConfigError(f'VIF {number} is not a mapping with an "id"')
        hybrid = str((vif.get("details") or {}).get("ovs_hybrid_plug")).lower() == "true"
        hybrid = hybrid and vif.get("type") in ("ovs", None)
        early = vif.get("vnic_type") in _BIND_TIME_VNIC_TYPES or (hybrid and not same_host)
        (split.bind_time if early else split.plug_time).append(vif["id"])
    return split
