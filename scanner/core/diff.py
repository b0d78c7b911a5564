"""The difference between two scans. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, overload

from scanner.core.link import Link

_NO_SCAN: Mapping[str, Any] = {"current": (), "removed": (), "updated": (), "timestamps": {}}


class DeviceInfo(dict[str, Any]):
    """One scan: a dict with Neutron's five keys, and three attributes.

    The keys are `current`, `added`, `updated`, `removed` and `timestamps`.
    `replugged` holds the updated devices that are a new incarnation, and
    `changed` those whose bridge, MTU or up flag changed.
    """

    _tick: int  # the tracker's clock at this scan, if it came from one

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.replugged: set[Any] = set()
        self.changed: set[Any] = set()
        self._links: dict[str, Link] = {}

    @property
    def links(self) -> Mapping[str, Link]:
        """The link of each current device, from the same instant as the scan."""
        return MappingProxyType(self._links)

    if TYPE_CHECKING:

        @overload
        def __getitem__(
            self, key: Literal["current", "added", "updated", "removed"]
        ) -> set[str]: ...
        @overload
        def __getitem__(self, key: Literal["timestamps"]) -> dict[str, Any]: ...
        @overload
        def __getitem__(self, key: str) -> Any: ...
        def __getitem__(self, key: str) -> Any: ...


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
    previous = _NO_SCAN if previous is None else previous
    now = set(_devices(current, "current"))
    stamps = dict(timestamps)
    before = _devices(previous["current"], 'previous["current"]')

    added, old = now - before, previous["timestamps"]
    # The sizes tell whether any device went, and a difference of large sets is slow.
    removed = before - now if len(before) + len(added) > len(now) else set()
    # Only a missing entry means "new": None is a stamp like any other.
    restamped = set()
    if old != stamps:
        restamped = {d for d, stamp in stamps.items() if old.get(d, stamp) != stamp} & now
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


def _devices(devices: Iterable[Any], what: str) -> set[Any]:
    if isinstance(devices, (str, bytes)):
        raise TypeError(f"{what} must be a collection of devices, not the string {devices!r}")
    return devices if isinstance(devices, set) else set(devices)
