"""The agent's status as Prometheus metrics. No label names a device."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, core, start_http_server
from prometheus_client.registry import Collector

from scanner.agent.status import STATES
from scanner.core.errors import ScannerError
from scanner.core.text import describe, printable


def serve(status: Callable[[], dict[str, Any]], host: str, port: int) -> None:
    """Answer scrapes on a thread until the process ends."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        where = f"{printable(host)} port {port}"
        raise ScannerError(f"cannot serve metrics on {where}: {describe(error)}") from None


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[core.Metric]:
        status = self._status()
        counts = status["counters"]
        states = collections.Counter(dict.fromkeys(STATES, 0))
        states.update(row["state"] for row in status["ports"])
        backlog: collections.Counter[str] = collections.Counter()
        lost: collections.Counter[str] = collections.Counter()
        for sink in status["sinks"]:
            backlog[sink["name"]] += sink["backlog"]
            lost[sink["name"]] += sink["lost"]
        gauge, counter = core.GaugeMetricFamily, core.CounterMetricFamily

        for kind, name, text, label, values in (
            (gauge, "ports", "Ports and portless devices.", "state", states),
            (counter, "events", "Events since the start.", "event", counts["events"]),
            (gauge, "sink_backlog", "Events that a sink has yet to take.", "sink", backlog),
            (counter, "sink_lost_events", "Events that left the journal untaken.", "sink", lost),
        ):
            family = kind(f"l2_scanner_{name}", text, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
        for kind, name, text, value in (
            (counter, "overflows", "Netlink overflows.", status["scanner"]["overflows"]),
            (counter, "retries", "Failed attempts, each to be retried.", counts["failed_attempts"]),
            (gauge, "unsaved_events", "Events waiting for the disk.", status["unsaved_events"]),
            (gauge, "errors", "Errors that status shows now.", len(status["errors"])),
        ):
            yield kind(f"l2_scanner_{name}", text, value)
        yield core.HistogramMetricFamily(
            "l2_scanner_time_to_plugged_seconds",
            "From a port being bound with its device there, to its plugged event.",
            buckets=list(counts["time_to_plugged"]["buckets"].items()),
            sum_value=counts["time_to_plugged"]["sum"],
        )
