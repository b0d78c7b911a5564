"""Says when one area of the host is looked at. No I/O."""

from __future__ import annotations

import math

from scanner.core.retry import Clock

# [wait for others] Whoever has made a change may not have finished, so a look waits until the area
# has been quiet for a moment, but not for ever. In seconds.
QUIET, LONGEST_SETTLE = 0.25, 0.6
_REST_FACTOR = 50  # so that looks which find nothing take 2% of the loop's time at most


class Pace:
    """A look is due once a change has settled, and every `period` seconds anyway.

    After a look that found nothing, further changes wait for a rest. So a burst of ports, or a
    program that keeps writing its own rules, costs few looks.
    """

    def __init__(self, period: float, clock: Clock) -> None:
        self._period = period
        self._clock = clock
        self._poll_at = clock() + period
        self._first_change_at = self._last_change_at = math.inf  # since the last look
        self._rest_until = 0.0

    @property
    def has_changed(self) -> bool:
        """Tell whether a change waits for its look."""
        return self._first_change_at < math.inf

    @property
    def due_at(self) -> float:
        return min(self._poll_at, self._change_due_at)

    @property
    def is_poll_due(self) -> bool:
        return self._clock() >= self._poll_at

    def note_change(self) -> None:
        self._last_change_at = self._clock()
        self._first_change_at = min(self._first_change_at, self._last_change_at)

    def begin_look(self) -> bool:
        """Take the look that is due, and tell whether it is for a change that has settled."""
        if self.is_poll_due:
            # All areas stay on one beat, as waking the loop costs as much as a look.
            self._poll_at += self._period * (1 + (self._clock() - self._poll_at) // self._period)
        if is_for_change := self._clock() >= self._change_due_at:
            self._first_change_at = self._last_change_at = math.inf
        return is_for_change

    def rest(self, began: float, longest: float) -> None:
        """Rest after a look that found nothing, in proportion to what it took."""
        self._rest_until = began + min(_REST_FACTOR * (self._clock() - began), longest)

    def end_rest(self) -> None:
        self._rest_until = 0.0

    @property
    def _change_due_at(self) -> float:
        settled_at = min(self._last_change_at + QUIET, self._first_change_at + LONGEST_SETTLE)
        return max(settled_at, self._rest_until)
