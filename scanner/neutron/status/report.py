"""Puts together what `status` shows, from the agent's memory.

It runs on the socket's own thread, beside a loop that may be busy or hung. So it takes no lock,
logs nothing, and copies whatever it goes through.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Collection
from typing import Any

from scanner import __version__
from scanner.core.retry import Clock
from scanner.neutron.common.interfaces import StockLoop
from scanner.neutron.host.state import Difference
from scanner.neutron.pipeline.backlog import Backlog, Waiting
from scanner.neutron.pipeline.batch import Batches
from scanner.neutron.pipeline.steps import this_host
from scanner.neutron.status import details, lookup
from scanner.neutron.status.explain import explain
from scanner.neutron.status.health import Health
from scanner.neutron.upkeep import Upkeep

Row = dict[str, Any]


class Reporter:
    def __init__(
        self,
        loop: StockLoop,
        backlog: Backlog,
        batches: Batches,
        upkeep: Upkeep,
        health: Health,
        clock: Clock,
    ) -> None:
        self.looked_at = clock()
        self._loop = loop
        self._backlog = backlog
        self._batches = batches
        self._upkeep = upkeep
        self._health = health
        self._clock = clock
        self._host = this_host()

    def report(self, asked: Collection[str] = ()) -> Row:
        """With `asked`, `ports` has only the ports that those words name, in detail."""
        upkeep, waiting = self._upkeep, self._backlog.waiting()
        differences = upkeep.standing()
        rows = self._rows(waiting, differences)
        report = {
            "agent": self._loop.agent_binary,
            "host": self._host,
            "version": __version__,
            "pid": os.getpid(),
            "age": round(self._clock() - self.looked_at, 1),
            "stuck": self._health.stuck(),
            "server": self._health.server(),
            "waiting": dict(collections.Counter(each.what for each in waiting.values())),
            "longest_wait": round(max((each.seconds for each in waiting.values()), default=0), 1),
            "repair": upkeep.repairs.is_on,
            "differences": [
                {"subject": each.subject, "what": str(each), "ports": len(each.taps)}
                for each in differences
            ],
            "repairs": upkeep.repairs.counts.copy(),
            "last_repairs": [repair._asdict() for repair in upkeep.repairs.latest.copy()],
            "catch_ups": upkeep.catch_up.count,
            "time_to_active": self._batches.time_to_active.report(),
            "states": dict(collections.Counter(row["state"] for row in rows)),
        }
        report["why"] = self._why_unsound(report, rows)
        if asked:
            records = getattr(self._batches.filters.firewall, "ports", {})
            named = ((row, self._words_for(row, asked, records)) for row in rows)
            rows = [self._in_detail(row, words) for row, words in named if words]
        return {**report, "ports": rows}

    def _rows(self, waiting: dict[str, Waiting], differences: list[Difference]) -> list[Row]:
        steps, host = self._batches.steps, self._upkeep.survey.host
        ports, records = steps.ports.copy(), getattr(self._batches.filters.firewall, "ports", {})
        affecting = collections.defaultdict(list)
        for difference in differences:
            for tap in difference.taps:
                affecting[tap].append(difference)
        rows = []
        for device in sorted({*self._batches.devices, *waiting}):
            port, link = ports.get(device), host and host.links.get(device)
            is_held = device in self._upkeep.catch_up.held
            verdict = explain(port, waiting.get(device), affecting[device], is_held)
            port_id = port.details["port_id"] if port else records.get(device, {}).get("id")
            name = link.name if link else device
            rows.append({"port_id": port_id, "device": device, "tap": name, **verdict._asdict()})
        return rows

    def _why_unsound(self, report: Row, rows: list[Row]) -> str | None:
        troubled = [row for row in rows if row["is_hosts_fault"]]
        reasons = [
            report["server"]["why"],
            report["stuck"] and f"the agent has been stuck {report['stuck']}",
            *(difference["what"] for difference in report["differences"]),
            *(f"{row['tap']}: {row['why']}" for row in troubled[:1]),
            not self._loop.iter_num and "the agent has not been through all its ports yet",
        ]
        return next((str(reason) for reason in reasons if reason), None)

    def _words_for(self, row: Row, asked: Collection[str], records: Row) -> list[str]:
        device = row["device"]
        port = self._batches.steps.ports.get(device)
        names = lookup.exact_names(port.details if port else {}, records.get(device, {}))
        return lookup.words_for(asked, row["port_id"], device, row["tap"], names)

    def _in_detail(self, row: Row, words: list[str]) -> Row:
        device, survey, steps = row["device"], self._upkeep.survey, self._batches.steps
        port, protected = steps.ports.get(device), vars(self._loop.mgr).get("protected", {})
        network = next((network for network in survey.networks if device in network.taps), None)
        known = port.details if port else {}
        return {
            **row,
            "named_by": words,
            "network": port and {name: known.get(name) for name in _NETWORK_FIELDS},
            "path": details.path(device, network, survey.host) if survey.host else [],
            "filters": details.filters(device, self._batches.filters.firewall),
            "anti_spoofing": details.anti_spoofing(protected.get(device)),
            "limits": details.limits(steps.policies.of(known) if port else None),
            "reported": port and port.reported and port.reported._asdict(),
            "differences": [str(each) for each in self._upkeep.standing() if device in each.taps],
        }


_NETWORK_FIELDS = "network_id", "network_type", "physical_network", "segmentation_id", "mtu"
