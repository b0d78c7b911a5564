"""The notification, and what a sink must offer to receive it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime, timezone

PLUGGED, UNPLUGGED, FAILED = "plugged", "unplugged", "failed"


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


@dataclasses.dataclass(frozen=True)
class Event:
    """One thing that happened to a port."""

    seq: int
    time: str  # ISO 8601, in UTC
    event: str  # "plugged", "unplugged" or "failed"
    device: str
    ifindex: int | None
    port_id: str | None
    reason: str
    server_id: str | None = None  # the device_id of a compute:* port

    def to_json(self) -> str:
        """Return the event's JSON line, in ASCII and without the newline."""
        fields = vars(self).copy()
        del fields["server_id"]
        return json.dumps(fields)


class Sink:
    """Takes events from the agent's journal, on a thread of its own."""

    def deliver(self, events: Sequence[Event]) -> None:
        """Take `events`, in order. If this raises, they are offered again later."""
        raise NotImplementedError

    def backlog(self) -> tuple[Sequence[int], str | None]:
        """For a sink with a queue: the `seq` of each event still in it, and any error.

        After a restart the sink is given those events again.
        """
        return (), None

    def close(self) -> None:
        """Free what the sink holds."""
