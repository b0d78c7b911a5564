"""Attempts, backoff and parking for each key. No I/O, and it never sleeps."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from scanner.core.errors import ConfigError

K = TypeVar("K", bound=Hashable)
Clock = Callable[[], float]


def check_seconds(name: str, value: float, least: float = 0.0) -> float:
    if not isinstance(value, (int, float)) or not math.isfinite(value) or value < least:
        raise ConfigError(f"{name} must be a number of seconds, at least {least:g}, not {value!r}")
    return value


@dataclasses.dataclass(frozen=True)
class RetryPolicy:
    """Wait `retry_delay`, doubling each time; after `max_attempts`, wait `cooldown`."""

    max_attempts: int = 5
    retry_delay: float = 1.0
    cooldown: float = 60.0

    def __post_init__(self) -> None:
        if not isinstance(self.max_attempts, int) or self.max_attempts < 1:
            raise ConfigError(f"max_attempts must be 1 or more, not {self.max_attempts!r}")
        check_seconds("retry_delay", self.retry_delay, 0.001)
        check_seconds("cooldown", self.cooldown, 0.001)

    def delay(self, attempts: int) -> float:
        if attempts >= self.max_attempts:
            return self.cooldown
        return min(self.retry_delay * 2.0 ** min(attempts - 1, 64), self.cooldown)


class Failure(NamedTuple):
    attempts: int
    error: str
    retry_at: float
    parked: bool  # out of attempts

    def explain(self, now: float) -> str:
        parked = " (parked)" if self.parked else ""
        wait = max(0.0, self.retry_at - now)
        return f"attempt {self.attempts} failed, next in {wait:.3g} s{parked}: {self.error}"


class RetryLedger(Generic[K]):
    """Remembers the keys whose last attempt failed. One thread writes to it."""

    def __init__(self, policy: RetryPolicy, clock: Clock = time.monotonic) -> None:
        self.policy = policy
        self.failures: dict[K, Failure] = {}
        self._clock = clock

    def fail(self, key: K, error: str) -> bool:
        """Count a failed attempt, and tell whether it is the one that parks `key`."""
        last = self.failures.get(key, Failure(0, "", 0.0, False))
        attempts = last.attempts + 1
        parked = last.parked or attempts >= self.policy.max_attempts
        delay = self.policy.cooldown if parked else self.policy.delay(attempts)
        self.failures[key] = Failure(attempts, error, self._clock() + delay, parked)
        return parked and not last.parked

    def forget(self, key: K) -> None:
        """Give `key` all its attempts back: it worked, or it is a new problem."""
        self.failures.pop(key, None)

    def wait_for(self, key: K) -> float:
        """Return the seconds until `key` may be tried; 0 means now."""
        failure = self.failures.get(key)
        return max(0.0, failure.retry_at - self._clock()) if failure else 0.0

    def explain(self, key: K) -> str:
        """Describe the last failure of `key`, for a log."""
        return self.failures[key].explain(self._clock())

    def expedite(self) -> None:
        """Allow each key one attempt now. The parked stay parked if it fails."""
        for key, failure in self.failures.items():
            self.failures[key] = failure._replace(retry_at=self._clock())

    def parked(self) -> dict[K, str]:
        """Return the last error of each key that is out of attempts. Any thread."""
        return {key: f.error for key, f in self.failures.copy().items() if f.parked}
