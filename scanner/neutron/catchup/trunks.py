"""Brings the trunk driver's memory up to date. It writes that back with each update of a port."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from scanner.neutron.catchup.reader import Reader
from scanner.neutron.common.jobs import Call, Job

_TRUNK = "Trunk"


def catch_up(reader: Reader, context: object, port_ids: Collection[str]) -> Job:
    """`port_ids` are those of this host's ports."""
    from neutron.api.rpc.callbacks.consumer import registry
    from neutron.api.rpc.callbacks.exceptions import CallbackNotFound

    try:
        callbacks = registry._get_manager().get_callbacks(_TRUNK)
    except CallbackNotFound:  # the agent has no trunk driver
        return
    for callback in callbacks:
        if not (memory := getattr(getattr(callback, "__self__", None), "_tapi", None)):
            continue
        known = memory._trunk_by_port_id
        for port_id in known.keys() - set(port_ids):  # it asks again, should that port come here
            del known[port_id]
        before = {port_id: _subports(trunk) for port_id, trunk in known.items()}
        pulled = yield from reader.pull(_TRUNK, "port_id", before)
        fresh = {trunk.port_id: trunk for trunk in pulled}
        for port_id, subports in before.items():
            old, new = known.get(port_id), fresh.get(port_id)
            if _subports(old) == subports != _subports(new):  # and no message has come meanwhile
                event = "updated" if new else "deleted"
                tell = partial(callback, context, _TRUNK, [new or old], event)
                yield Call(f"wiring the trunk of port {port_id}", tell, is_local=True)


def _subports(trunk: Any) -> tuple[str, set[tuple[str, int]]] | None:
    return (trunk.id, {(s.port_id, s.segmentation_id) for s in trunk.sub_ports}) if trunk else None
