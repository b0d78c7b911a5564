"""Brings the MACs found in an appliance together with the MACs expected."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from scanner.core.errors import ConfigError
from scanner.core.retry import Clock, RetryLedger, RetryPolicy, check_seconds
from scanner.core.text import describe, printable
from scanner.devices import DeviceScanner

__all__ = ["HotplugReconciler", "Progress"]

LOG = logging.getLogger(__name__)

_READING = "found"  # the ledger's key for reading the MACs


class Progress(NamedTuple):
    """Where an appliance stands after one call to `reconcile`."""

    missing: set[str]
    extra: set[str]
    failed: dict[str, str]  # out of attempts, with the last error
    next_in: float | None  # call again within this many seconds; None when converged

    @property
    def converged(self) -> bool:
        return self.next_in is None


class HotplugReconciler:
    """Serves one appliance. It has no thread and never sleeps.

    :param found: a `DeviceScanner(key="mac")`, or a call that returns the MACs now.
    :param attach: asks for the device with that MAC; it may show up later.
    :param detach: asks for its removal.
    :param appear_timeout: how long either may take, and how long it must then last.
    :param poll_interval: how soon to look again while one is under way.
    """

    def __init__(
        self,
        found: DeviceScanner | Callable[[], Iterable[str]],
        attach: Callable[[str], object],
        detach: Callable[[str], object],
        *,
        appear_timeout: float = 30.0,
        poll_interval: float = 1.0,
        max_attempts: int = RetryPolicy.max_attempts,
        retry_delay: float = RetryPolicy.retry_delay,
        cooldown: float = RetryPolicy.cooldown,
        clock: Clock = time.monotonic,
    ) -> None:
        self._found = found.get_all_devices if isinstance(found, DeviceScanner) else found
        self._calls = {"attach": attach, "detach": detach}
        self._appear_timeout = check_seconds("appear_timeout", appear_timeout)
        self._poll_interval = check_seconds("poll_interval", poll_interval, 0.001)
        self._clock = clock
        policy = RetryPolicy(max_attempts, retry_delay, cooldown)
        self._ledger: RetryLedger[tuple[str, str]] = RetryLedger(policy, clock)
        self._under_way: dict[tuple[str, str], float] = {}  # job -> deadline
        self._must_last_until: dict[tuple[str, str], float] = {}  # done, but it may not last
        self._last_found: set[str] = set()

    def reconcile(self, expected: Iterable[str]) -> Progress:
        """Make the calls that are due, at most one for each MAC, and return at once."""
        wanted = _macs([expected] if isinstance(expected, str) else expected)
        if self._read():
            called = [job for job in self._jobs(wanted) if self._advance(job)]
            if called:
                self._read()  # a call may have worked on the spot
        jobs = self._jobs(wanted)
        # A call that is no longer wanted may still take effect, and need undoing.
        waits = [self._wait_for(job) for job in {*jobs, *self._under_way}]
        if (_READING, _READING) in self._ledger.failures:
            waits = [self._ledger.wait_for((_READING, _READING))]
        return Progress(
            missing=wanted - self._last_found,
            extra=self._last_found - wanted,
            failed={
                j[1]: why
                for j, why in self._ledger.parked().items()
                if j not in self._must_last_until
            },
            next_in=min(waits, default=None),
        )

    def retry_now(self) -> None:
        """Let the next `reconcile` try everything that failed, once."""
        self._ledger.expedite()

    def _read(self) -> bool:
        job = _READING, _READING
        if self._ledger.wait_for(job):
            return False
        try:
            # A tunnel's address is no MAC, and nobody can hot-plug it.
            self._last_found = {mac for mac in map(_mac, self._found()) if mac}
        except Exception as error:
            self._fail(job, describe(error))
            return False
        self._ledger.forget(job)
        return True

    def _jobs(self, wanted: set[str]) -> list[tuple[str, str]]:
        """Return what is left to do, and forget what is done or no longer wanted."""
        # Detaching comes first, as it may free the slot that an attach needs.
        jobs = [("detach", mac) for mac in sorted(self._last_found - wanted)]
        jobs += [("attach", mac) for mac in sorted(wanted - self._last_found)]
        now = self._clock()
        for job in {*self._ledger.failures, *self._under_way, *self._must_last_until}:
            verb, mac = job
            if job in jobs:
                if self._must_last_until.pop(job, now) > now:
                    self._fail(job, "the device " + ("went" if verb == "attach" else "came back"))
            elif verb != _READING:
                done = (mac in self._last_found) == (verb == "attach")
                if (done or self._under_way.get(job, now) <= now) and job in self._under_way:
                    del self._under_way[job]
                    self._must_last_until[job] = now + self._appear_timeout
                if (mac in wanted) != (verb == "attach") or self._must_last_until.get(
                    job, now
                ) <= now:
                    self._must_last_until.pop(job, None)
                    self._ledger.forget(job)
        return jobs

    def _advance(self, job: tuple[str, str]) -> bool:
        """Tell whether a call was made for `job` and returned."""
        verb, mac = job
        if job in self._under_way:
            if self._clock() >= self._under_way[job]:
                del self._under_way[job]
                outcome = "show up" if verb == "attach" else "go"
                self._fail(job, f"the device did not {outcome} in {self._appear_timeout:g} s")
            return False
        if self._ledger.wait_for(job):
            return False
        try:
            self._calls[verb](mac)
        except Exception as error:
            self._fail(job, describe(error))
            return False
        self._under_way[job] = self._clock() + self._appear_timeout
        return True

    def _wait_for(self, job: tuple[str, str]) -> float:
        if job in self._under_way:
            return max(0.0, min(self._under_way[job] - self._clock(), self._poll_interval))
        return self._ledger.wait_for(job)

    def _fail(self, job: tuple[str, str], error: str) -> None:
        if self._ledger.fail(job, error):
            what = "read the MACs" if job[0] == _READING else " ".join(job)
            LOG.error("Cannot %s; next in %g s: %s", what, self._ledger.policy.cooldown, error)


def _mac(text: str) -> str | None:
    digits = re.sub(r"[-:.]", "", str(text).strip().lower())
    return bytes.fromhex(digits).hex(":") if re.fullmatch("[0-9a-f]{12}", digits) else None


def _macs(texts: Iterable[str]) -> set[str]:
    macs = set()
    for text in texts:
        if (mac := _mac(text)) is None:
            raise ConfigError(f'"{printable(text)}" is not a MAC address')
        macs.add(mac)
    return macs
