"""The ports that are bound to this host. Any thread may change them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from scanner.agent.decide import State
from scanner.agent.port import Port, check_no_clash
from scanner.core.ports import device_of, normalize_id


class Bindings:
    """Keeps only the last values of a port, however often it changed."""

    def __init__(self, managed: bool, remembered: Mapping[str, State]) -> None:
        self.managed = managed
        self._lock = threading.Lock()
        self._touched: set[str] = set()
        # Until the first good list of ports, what the last run knew stands.
        self._ports = {d: state.port for d, state in remembered.items() if managed and state.port}
        self._observed = {d for d, state in remembered.items() if state.bound and not state.port}

    def of(self, device: str) -> tuple[bool, Port | None]:
        """Return whether `device` counts as bound, and its port if it has one."""
        port = self._ports.get(device)
        if port and port.other_back_end:
            return False, None
        return bool(port) or not self.managed or device in self._observed, port

    def ports(self) -> dict[str, Port]:
        with self._lock:
            return self._ports.copy()

    def on_bridge(self, bridge: str) -> list[str]:
        return [device for device, port in self.ports().items() if port.bridge == bridge]

    def bind(self, port: Port) -> None:
        with self._lock:
            check_no_clash(_checked(port), self._ports.get(port.device))
            self._ports[port.device] = port
            self._touched.add(port.device)

    def unbind(self, port_id: str) -> None:
        port_id = normalize_id(port_id)
        with self._lock:
            port = self._ports.get(device_of(port_id))
            if port is not None and port.id == port_id:
                del self._ports[port.device]
                self._touched.add(port.device)

    def replace(self, ports: Iterable[Port]) -> None:
        new: dict[str, Port] = {}
        for port in ports:
            check_no_clash(_checked(port), new.get(port.device))
            new[port.device] = port
        with self._lock:
            old, self._ports = self._ports, new
            self._touched.update(d for d in old.keys() | new.keys() if old.get(d) != new.get(d))
            self._touched |= self._observed
            self._observed = set()

    def take_touched(self) -> set[str]:
        with self._lock:
            touched, self._touched = self._touched, set()
        return touched


def _checked(port: Port) -> Port:
    if not isinstance(port, Port):
        raise TypeError(f"expected a scanner.agent.Port, not {type(port).__name__}")
    return port
