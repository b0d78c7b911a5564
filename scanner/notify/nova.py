"""Tells Nova of plugs and unplugs, for hosts where no Neutron server does."""

from __future__ import annotations

import copy
import logging
import re
import threading
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from scanner.core.retry import check_seconds
from scanner.core.text import describe, printable
from scanner.notify.event import PLUGGED, UNPLUGGED, Event, Sink
from scanner.notify.outbox import BACKOFF, Key, Outbox

if TYPE_CHECKING:
    from keystoneauth1.adapter import Adapter

__all__ = ["NovaSink"]

LOG = logging.getLogger(__name__)

_MOST_PORTS = 100
_TIMEOUT = 30.0  # where the session has none
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*):[^/\s]*@")


class NovaSink(Sink):
    """Sends `network-vif-unplugged` and `network-vif-plugged` from a thread of its own.

    :param adapter: a keystoneauth adapter for the compute service.
    :param patience: for how long a server that has no host yet is retried.
    """

    def __init__(self, adapter: Adapter, patience: float = 300.0) -> None:
        self._adapter = _with_a_timeout(adapter)
        self._patience = check_seconds("patience", patience)
        self._outbox = Outbox()
        self._progress = threading.Condition()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._ports_at_once = _MOST_PORTS
        self._outages = 0
        self._error: str | None = None

    def deliver(self, events: Sequence[Event]) -> None:
        """Queue the plugs and unplugs that have a `server_id`. It never waits for Nova."""
        with self._progress:
            for event in events:
                if event.server_id and event.port_id and event.event in (PLUGGED, UNPLUGGED):
                    if _server_uuid(event):
                        self._outbox.put(event)
                    else:  # Nova would refuse the whole batch
                        _drop([event], "its device_id is not a UUID")
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="nova-sink", daemon=True)
                self._thread.start()
            self._progress.notify_all()

    def backlog(self) -> tuple[Sequence[int], str | None]:
        with self._progress:
            seqs = self._outbox.seqs()
            return seqs, (self._error or self._outbox.why_deferred()) if seqs else None

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until nothing is left to send."""
        with self._progress:
            return self._progress.wait_for(lambda: not self._outbox.ports, timeout)

    def close(self) -> None:
        """Stop sending, and drop what is queued; `flush` first to keep it."""
        self._closing.set()
        with self._progress:
            self._progress.notify_all()

    def _run(self) -> None:
        while True:
            with self._progress:
                while not (batch := self._outbox.batch(self._ports_at_once)):
                    if self._closing.is_set():
                        return
                    self._progress.wait(self._outbox.next_in())
            if self._closing.is_set():
                return
            try:
                status, codes = self._post([event for events in batch.values() for event in events])
                problem = f"Nova answered {status}"
            except Exception as error:
                status, codes, problem = 0, [], _URL_PASSWORD.sub(r"\1:***@", describe(error))
            with self._progress:
                pause = self._handle_answer(batch, status, codes, problem)
                self._progress.notify_all()
            self._closing.wait(pause)

    def _post(self, events: list[Event]) -> tuple[int, list[int]]:
        """Return the HTTP status and, if it is a success, the code of each event."""
        body = [
            {
                "name": f"network-vif-{event.event}",
                "server_uuid": _server_uuid(event),
                "tag": event.port_id,
                "status": "completed",
            }
            for event in events
        ]
        # On a 401 keystoneauth gets a new token and tries once more by itself.
        response = self._adapter.post(
            "/os-server-external-events",
            json={"events": body},
            raise_exc=False,
            log=False,
        )
        if response.status_code == 400 and "badRequest" not in response.text:
            raise ValueError("400 from something that is not Nova; is the endpoint right?")
        if response.status_code not in (200, 207):
            return response.status_code, []
        try:  # a proxy's 200 page is not an answer
            codes = {_name(sent): int(sent["code"]) for sent in response.json()["events"]}
            return response.status_code, [codes[_name(sent)] for sent in body]
        except (ValueError, KeyError, TypeError):
            raise ValueError("the answer is not Nova's list of events") from None

    def _handle_answer(
        self, batch: dict[Key, list[Event]], status: int, codes: list[int], problem: str
    ) -> float:
        """Act on one answer, and return how long to pause before the next request."""
        if codes:
            answers = iter(codes)
            for key, events in batch.items():
                self._handle_code(key, events, max(next(answers) for _ in events))
            if self._error:
                LOG.warning("Nova takes events again")
            self._ports_at_once = min(2 * self._ports_at_once, _MOST_PORTS)
            self._error, self._outages = None, 0
            return 0
        if status in (400, 413, 500):
            # One port may be the cause: halving finds it, and the others get through.
            if len(batch) == 1:
                self._handle_code(*next(iter(batch.items())), status)
            self._ports_at_once = (len(batch) + 1) // 2
            if status != 500:
                return 0
            for key in batch:
                self._outbox.send_last(key)
        if status != 500 or len(batch) > 1:  # a lone port backs off by itself
            self._outages += 1
        if problem != self._error:
            LOG.error("Cannot send events to Nova; they wait: %s", problem)
        self._error = problem
        return BACKOFF.delay(max(1, self._outages))

    def _handle_code(self, key: Key, events: list[Event], code: int) -> None:
        if code >= 500:
            self._outbox.defer(key, f"Nova answered {code} for port {printable(key[1])}")
            return
        if code == 422:
            why = f"server {printable(key[0])} has no host"
            if self._outbox.defer(key, why) < self._patience:
                return
            _drop(events, f"it still has no host after {self._patience:g} s")
        elif code != 200:
            _drop(events, "Nova does not know it" if code == 404 else f"Nova answered {code}")
        self._outbox.remove(key, events)


def _with_a_timeout(adapter: Adapter) -> Adapter:
    """Only a session's timeout covers the calls to Keystone. The caller's own is not changed."""
    if not adapter.session.timeout:
        adapter = copy.copy(adapter)
        adapter.session = copy.copy(adapter.session)
        adapter.session.timeout = _TIMEOUT
    return adapter


def _name(sent: dict[str, Any]) -> tuple[str, str, str]:
    return sent["server_uuid"], sent["tag"], sent["name"]


def _server_uuid(event: Event) -> str | None:
    try:
        return str(uuid.UUID(event.server_id))  # Nova knows only the lower-case form
    except ValueError:
        return None


def _drop(events: list[Event], why: str) -> None:
    for event in events:
        port, server = printable(event.port_id), printable(event.server_id)
        LOG.warning("Dropped %s of port %s for server %s: %s", event.event, port, server, why)
