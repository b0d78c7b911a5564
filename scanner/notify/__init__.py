"""The event, its sinks and the waiter. `scanner.notify.nova` has the Nova sink."""

from scanner.notify.event import Event, Sink
from scanner.notify.jsonlines import JsonLinesSink
from scanner.notify.vifs import split_vifs
from scanner.notify.waiter import PortFailedError, Waiter, WaitTimeoutError

__all__ = [
    "Event",
    "JsonLinesSink",
    "PortFailedError",
    "Sink",
    "WaitTimeoutError",
    "Waiter",
    "split_vifs",
]
