"""What the loop is busy with, so that the heartbeat can tell when it is stuck."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator

from scanner.core.retry import Clock

LOG = logging.getLogger(__name__)

STUCK_AFTER = 30.0
_WORTH_A_LINE = 0.5  # seconds


class Activity:
    """The loop's thread writes it, and any thread may read it."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._now: tuple[str | None, float] = None, 0.0  # what, and since when
        self._blocked: tuple[str, float] | None = None

    @contextlib.contextmanager
    def doing(self, what: str) -> Iterator[None]:
        outer, self._now = self._now[0], (what, self._clock())
        try:
            yield
        finally:
            if (seconds := self._clock() - self._now[1]) > _WORTH_A_LINE:
                LOG.debug("The loop spent %.1f s in %s", seconds, what)
            self._now = outer, self._clock()  # an inner step that ends is progress

    def blocked_by(self, what: str | None) -> None:
        """Note a step that fails again and again, and that all else waits for."""
        if what is None:
            self._blocked = None
        elif self._blocked is None:
            self._blocked = what, self._clock()

    def stuck(self, calls: Iterable[tuple[str, float]]) -> str | None:
        """Say which step or which of the unanswered `calls` has taken too long, if any has."""
        for what, since in (self._blocked or self._now, *calls):
            if what and (seconds := self._clock() - since) > STUCK_AFTER:
                return f"for {seconds:.0f} s in {what}"
        return None
