"""What a port's view reads anew: the port from the server, and its drops from the kernel.

Each read is on a thread of its own, so neither holds up the loop, and none changes anything.
"""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from scanner.core.ports import device_of
from scanner.core.text import describe
from scanner.neutron.catchup.reader import Reader
from scanner.neutron.common import root
from scanner.neutron.common.interfaces import Loop
from scanner.neutron.firewall import counters
from scanner.neutron.pipeline.steps import this_host
from scanner.neutron.status import serverport
from scanner.neutron.status.serverport import ServerPort

PATIENCE = 2.0  # seconds
_MOST_PORTS = 8  # of one question
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Inquiry:
    """The reads fill it in, and the socket's thread takes what is there when its time is up."""

    def __init__(
        self,
        chains: Mapping[str, Mapping[str, str]],
        unknown_words: Collection[str],
        port_ids: Mapping[str, str | None],
    ) -> None:
        """`chains` has those of each device that is asked about, and `port_ids` every device's."""
        self.began = time.time()
        self.error: str | None = "it was not asked, as the agent is busy or waits for it already"
        self.ports: dict[str, ServerPort | None] = {}  # by device; None if the server has none
        self.deleted: set[str] = set()  # port ids
        self.by_word: dict[str, list[ServerPort]] = {}  # for the ids that no port was known by
        self.dropped: dict[str, dict[str, Any]] = {}  # by device and cause
        self._chains = dict(list(chains.items())[:_MOST_PORTS])
        self._words = [word for word in unknown_words if _UUID.fullmatch(word.lower())][
            :_MOST_PORTS
        ]
        self._port_ids = port_ids

    def words_of(self, port_id: str | None) -> set[str]:
        """Return the words that the server has shown to name a port."""
        return {w.lower() for w, ports in self.by_word.items() if port_id in [p.id for p in ports]}

    def why_unread(self, device: str) -> str | None:
        is_asked = device in self._chains or device in self.ports
        return self.error if is_asked else f"it is asked about {_MOST_PORTS} ports at most"

    def read_server(self, loop: Loop) -> None:
        self.error = f"the server gave no answer in {PATIENCE:.0f} s"
        try:
            self._read_server(loop)
        except Exception as error:
            self.error = f"the server could not be read: {describe(error)}"
        else:
            self.error = None

    def read_drops(self) -> None:
        for device, chains in self._chains.items():
            counts = counters.dropped(chains, root.execute).items()
            self.dropped[device] = {c: {"packets": n, "why": counters.CAUSES[c]} for c, n in counts}

    def _read_server(self, loop: Loop) -> None:
        ids, reader = {device: self._port_ids[device] for device in self._chains}, Reader(loop)
        if unknown := [device for device in ids if not ids[device]]:
            # It is the one call that finds a port by its device and writes nothing.
            info = loop.sg_plugin_rpc.security_group_info_for_devices(loop.context, unknown)
            ids.update({port["device"]: port_id for port_id, port in info["devices"].items()})
        words = {word.lower(): word for word in self._words}
        pulled = _pull(reader, "id", {*filter(None, ids.values()), *words})
        pulled += _pull(reader, "device_id", words.keys() - {port.id for port in pulled})
        for port in pulled:
            names = device_of(port.id), str(port.mac_address).lower()
            for device in self._port_ids.keys() & names:
                if self._port_ids[device] in (None, port.id):
                    ids[device] = port.id
        found = {port.id: serverport.from_object(port, this_host()) for port in pulled}
        self.by_word = {
            word: [found[port.id] for port in pulled if plain in (port.id, port.device_id)]
            for plain, word in words.items()
        }
        self.deleted = {self._port_ids[device] or "" for device in self._chains} - found.keys()
        self.ports = {device: found.get(port_id or "") for device, port_id in ids.items()}


def _pull(reader: Reader, field: str, values: Collection[str]) -> list[Any]:
    """Make the job's calls on this thread."""
    job = reader.pull("Port", field, values)
    try:
        call = next(job)
        while True:
            call = job.send(call.function())
    except StopIteration as end:
        return list(end.value)
