"""The work that the loop still owes each device, and what to take next. No I/O."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from scanner.core.diff import DeviceInfo
from scanner.core.retry import Clock, RetryLedger, RetryPolicy

# A small first batch plugs the first ports soon; larger ones share the firewall's work.
FIRST_BATCH, LARGEST_BATCH = 8, 64
# News overtakes a sync or a retry that is up to this much older, so none starves.
_HEAD_START = 30.0


@dataclasses.dataclass
class _Work:
    kinds: set[str]  # of "added", "updated", "replugged" and "removed"
    place: float  # in the queue, as a time
    not_before: float = 0.0
    most: int = LARGEST_BATCH  # halved each time it is in a batch that fails


class Backlog:
    """A device stays here, as what it was, until its batch has worked."""

    def __init__(self, policy: RetryPolicy, clock: Clock = time.monotonic) -> None:
        self.ledger: RetryLedger[Any] = RetryLedger(policy, clock)
        self._work: dict[Any, _Work] = {}
        self._size = FIRST_BATCH
        self._clock = clock

    def merge(self, info: Mapping[str, Any], known: Iterable[Any], removal_hold: float) -> None:
        """Take in a scan; `known` is the previous one's `current`."""
        came = set(info["added"]).difference(known)
        for device in info["removed"]:
            # If it is back within the hold, its filters never come off.
            self._work[device] = _Work({"removed"}, self._clock(), self._clock() + removal_hold)
            self.ledger.forget(device)
        for device in info["added"]:
            self.owe(device, "added", news=device in came)
        for device in info["updated"]:
            self.owe(device, "updated")
        self.ledger.expedite(info["updated"])  # the update may be the cure, or an admin-down
        for device in getattr(info, "replugged", ()):
            self.owe(device, "replugged")
            self.ledger.forget(device)

    def owe(self, device: Any, kind: str, news: bool = True) -> None:
        place = self._clock() + (0 if news else _HEAD_START)
        work = self._work.setdefault(device, _Work(set(), place))
        if "removed" in work.kinds:
            # Added too, as a removal that failed may have got as far as the filters.
            work = self._work[device] = _Work({"added", "updated", "replugged"}, place)
            self.ledger.forget(device)
        work.kinds.add(kind)
        work.place = min(work.place, place)

    def reported_down(self, device: Any) -> None:
        """Note that a replug's first half is done; a retry must not take the port down again."""
        if device in self._work:
            self._work[device].kinds.discard("replugged")

    def next_in(self) -> float | None:
        """Return the seconds until there is something to take; None if nothing is owed."""
        return min(map(self._wait_for, self._work), default=None)

    def take(self) -> DeviceInfo | None:
        """Return the next batch, if any device is ready."""
        ready = [device for device in self._work if not self._wait_for(device)]
        if not ready:
            return None
        ready.sort(key=lambda device: self._work[device].place)
        most = self._work[ready[0]].most
        devices = [d for d in ready if self._work[d].most == most][: min(most, self._size)]
        self._size = min(4 * self._size, LARGEST_BATCH) if ready != devices else FIRST_BATCH
        return self.batch(devices)

    def batch(self, devices: Iterable[Any] = ()) -> DeviceInfo:
        def having(kind: str) -> set[Any]:
            return {device for device in devices if kind in self._work[device].kinds}

        batch = DeviceInfo(added=having("added"), updated=having("updated"))
        batch["removed"], batch.replugged = having("removed"), having("replugged")
        return batch

    def done(self, device: Any) -> None:
        self._work.pop(device, None)
        self.ledger.forget(device)

    def hold(self, device: Any, seconds: float) -> None:
        self._work[device].not_before = self._clock() + seconds

    def split(self, devices: Collection[Any]) -> None:
        """Retry `devices` in halves, to find the one that fails."""
        for device in devices:
            self._work[device].most = max(1, len(devices) // 2)

    def fail(self, device: Any, error: str) -> bool:
        """Count a failure of this device's own, and tell whether it parks it."""
        self.split([device])
        parked = self.ledger.fail(device, error)
        self._work[device].place = self.ledger.failures[device].retry_at + _HEAD_START
        return parked

    def start_small(self) -> None:
        self._size = FIRST_BATCH

    def _wait_for(self, device: Any) -> float:
        return max(self._work[device].not_before - self._clock(), self.ledger.wait_for(device))
