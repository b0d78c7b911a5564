"""The work that the loop still owes each device, and what to take next. No I/O."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Mapping
from typing import Any

from scanner.diff import DeviceInfo
from scanner.retry import Clock, RetryLedger, RetryPolicy

# A small first batch plugs the first ports soon; larger ones share the firewall's work.
FIRST_BATCH, LARGEST_BATCH = 8, 64


@dataclasses.dataclass
class _Work:
    kinds: set[str]  # of "added", "updated", "replugged" and "removed"
    news: bool  # asked for by more than a sync
    not_before: float = 0.0
    alone: bool = False  # it was in a batch that failed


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
            self._work[device] = _Work({"removed"}, True, self._clock() + removal_hold)
            self.ledger.forget(device)
        for device in info["added"]:
            self.owe(device, "added", news=device in came)
        for device in info["updated"]:
            self.owe(device, "updated")
        for device in getattr(info, "replugged", ()):
            self.owe(device, "replugged")
            self.ledger.forget(device)

    def owe(self, device: Any, kind: str, news: bool = True) -> None:
        work = self._work.setdefault(device, _Work(set(), news))
        if "removed" in work.kinds:
            # Added too, as a removal that failed may have got as far as the filters.
            work = self._work[device] = _Work({"added", "updated", "replugged"}, True)
            self.ledger.forget(device)
        work.kinds.add(kind)
        work.news |= news

    def next_in(self) -> float | None:
        """Return the seconds until there is something to take; None if nothing is owed."""
        return min(map(self._wait_for, self._work), default=None)

    def take(self) -> DeviceInfo | None:
        """Return the next batch: news, then what a sync asks for, then retries one by one."""
        ready = [device for device in self._work if not self._wait_for(device)]
        together = [device for device in ready if not self._work[device].alone]
        together.sort(key=lambda device: not self._work[device].news)
        devices = together[: self._size] or ready[:1]
        more = len(together) > self._size
        self._size = min(4 * self._size, LARGEST_BATCH) if more else FIRST_BATCH
        return self.batch(devices) if devices else None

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

    def isolate(self, devices: Iterable[Any]) -> None:
        for device in devices:
            self._work[device].alone = True

    def fail(self, device: Any, error: str) -> bool:
        """Count a failure of this device's own, and tell whether it parks it."""
        self._work[device] = self._work.pop(device)  # retries take turns
        self.isolate([device])
        return self.ledger.fail(device, error)

    def start_small(self) -> None:
        self._size = FIRST_BATCH

    def _wait_for(self, device: Any) -> float:
        return max(self._work[device].not_before - self._clock(), self.ledger.wait_for(device))
