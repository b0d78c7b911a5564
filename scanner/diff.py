"""The difference between two scans. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from scanner.link import Link

_NO_SCAN: Mapping[str, Any] = {"current": (), "removed": (), "updated": (), "timestamps": {}}


class DeviceInfo(dict[str, Any]):
    """One scan: a dict with Neutron's five keys, and three attributes.

    The keys are `current`, `added`, `updated`, `removed` and `timestamps`.
    `replugged` holds the updated devices that are a new incarnation, and
    `changed` those whose bridge, MTU or up flag changed.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.replugged: set[Any] = set()
        self.changed: set[Any] = set()
        self._links: dict[str, Link] = {}
        self._tick: int | None = None  # the tracker's clock at this scan

    @property
    def links(self) -> Mapping[str, Link]:
        """The link of each current device, from the same instant as the scan."""
        return MappingProxyType(self._links)


def diff_devices(
    previous: Mapping[str, Any] | None,
    current: Iterable[Any],
    timestamps: Mapping[Any, Any],
    updated: Iterable[Any] = (),
    sync: bool = False,
) -> DeviceInfo:
    """Compare the devices and stamps of now with the scan `previous`.

    `updated` names devices to report as updated if they exist. With `sync`,
    every device is added, and what `previous` reported is reported again
    where it still holds.
    """
    return diff_with_hint(previous, current, timestamps, updated, sync, ())


def diff_with_hint(
    previous: Mapping[str, Any] | None,
    current: Iterable[Any],
    timestamps: Mapping[Any, Any],
    updated: Iterable[Any],
    sync: bool,
    hint: Collection[Any],
) -> DeviceInfo:
    """`diff_devices`, and quicker if `hint` holds every device whose stamp moved."""
    previous = _NO_SCAN if previous is None else previous
    now = set(_devices(current, "current"))
    stamps = dict(timestamps)
    before = _devices(previous["current"], 'previous["current"]')

    added = now - before
    # Counting first spares a pass over every device when none has gone.
    removed = before - now if len(before) + len(added) != len(now) else set()
    restamped = _restamped(previous["timestamps"], stamps, hint) & now
    marked = restamped | (_devices(updated, "updated") & now)
    replugged = {device for device in restamped if stamps[device] is not None}

    if sync:
        added = set(now)
        removed |= set(previous["removed"]) - now
        marked |= now.intersection(previous["updated"])
        replugged |= marked.intersection(getattr(previous, "replugged", ()))

    info = DeviceInfo(current=now, added=added, updated=marked, removed=removed, timestamps=stamps)
    info.replugged = replugged
    return info


def _restamped(old: Mapping[Any, Any], new: dict[Any, Any], hint: Collection[Any]) -> set[Any]:
    # Comparing whole dicts is five times quicker than going through one.
    guess = old
    if hint:
        guess = dict(old)
        for device in hint:
            guess.pop(device, None)
        guess.update((device, new[device]) for device in hint if device in new)
    # Only a missing entry means "new": None is a stamp like any other.
    return {d for d in (hint if guess == new else new) if d in new and old.get(d, new[d]) != new[d]}


def _devices(devices: Iterable[Any], what: str) -> set[Any]:
    if isinstance(devices, (str, bytes)):
        raise TypeError(f"{what} must be a collection of devices, not the string {devices!r}")
    return devices if isinstance(devices, set) else set(devices)
