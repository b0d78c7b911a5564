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

Job = tuple[str, str]  # "attach" or "detach", and a MAC
_READ = "read", "found"  # reading the MACs is retried like a job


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
        self._ledger: RetryLedger[Job] = RetryLedger(policy, clock)
        self._under_way: dict[Job, float] = {}  # job -> deadline
        self._must_last_until: dict[Job, float] = {}  # done, but it may not last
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
        if _READ in self._ledger.failures:
            waits = [self._ledger.wait_for(_READ)]
        parked = self._ledger.parked().items()
        return Progress(
            missing=wanted - self._last_found,
            extra=self._last_found - wanted,
            failed={job[1]: why for job, why in parked if job not in self._must_last_until},
            next_in=min(waits, default=None),
        )

    def retry_now(self) -> None:
        """Let the next `reconcile` try everything that failed, once."""
        self._ledger.expedite()

    def _read(self) -> bool:
        if self._ledger.wait_for(_READ):
            return False
        try:
            # A tunnel's address is no MAC, and nobody can hot-plug it.
            self._last_found = {mac for mac in map(_mac, self._found()) if mac}
        except Exception as error:
            self._fail(_READ, describe(error))
            return False
        self._ledger.forget(_READ)
        return True

    def _jobs(self, wanted: set[str]) -> list[Job]:
        """Return what is left to do, having brought the record of earlier jobs up to date."""
        for job in {*self._ledger.failures, *self._under_way, *self._must_last_until} - {_READ}:
            self._review(job, wanted)
        # Detaching comes first, as it may free the slot that an attach needs.
        jobs = [("detach", mac) for mac in sorted(self._last_found - wanted)]
        return jobs + [("attach", mac) for mac in sorted(wanted - self._last_found)]

    def _review(self, job: Job, wanted: set[str]) -> None:
        """Fail a job whose effect did not last, and forget one that has lasted or is unwanted."""
        verb, mac = job
        attaches, now = verb == "attach", self._clock()
        is_wanted = (mac in wanted) == attaches
        is_done = (mac in self._last_found) == attaches

        if is_wanted and not is_done:
            if self._must_last_until.pop(job, now) > now:
                self._fail(job, "the device went" if attaches else "the device came back")
            return
        if job in self._under_way and (is_done or self._under_way[job] <= now):
            del self._under_way[job]
            self._must_last_until[job] = now + self._appear_timeout
        has_lasted = self._must_last_until.get(job, now) <= now
        if has_lasted or not is_wanted:
            self._must_last_until.pop(job, None)
            self._ledger.forget(job)

    def _advance(self, job: Job) -> bool:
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

    def _wait_for(self, job: Job) -> float:
        if job in self._under_way:
            return max(0.0, min(self._under_way[job] - self._clock(), self._poll_interval))
        return self._ledger.wait_for(job)

    def _fail(self, job: Job, error: str) -> None:
        if self._ledger.fail(job, error):
            what = "read the MACs" if job == _READ else " ".join(job)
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
