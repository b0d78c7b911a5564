"""All that the pipeline does in another way for another kind of manager."""

from __future__ import annotations

from collections.abc import Collection

from scanner.devices import LoopScanner
from scanner.neutron.common.interfaces import BridgeManager, Details, Loop
from scanner.neutron.firewall import spoofing
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.manager import ScannerManagerMixin


class Adapter:
    """For any manager. It makes only the stock loop's calls."""

    bridge_manager: BridgeManager | None = None

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @property
    def scanner(self) -> LoopScanner | None:
        manager = self._loop.mgr
        return manager.device_scanner if isinstance(manager, ScannerManagerMixin) else None

    def protect(self, ports: Collection[Details]) -> None:
        """Set their anti-spoofing."""
        for details in ports:
            self._loop.mgr.setup_arp_spoofing_protection(details["device"], details)


class BridgeAdapter(Adapter):
    bridge_manager: BridgeManager

    def __init__(self, loop: Loop, manager: BridgeManager) -> None:
        super().__init__(loop)
        self.bridge_manager = manager

    def protect(self, ports: Collection[Details]) -> None:
        if ports and not self.bridge_manager.has_transactions():
            kept = spoofing.in_place(ports)
            self.bridge_manager.protected.update(kept)
            ports = [port for port in ports if port["device"] not in kept]
        if len(ports) < 2 or not self.bridge_manager.try_to_protect_all(ports):
            super().protect(ports)


def adapter_for(loop: Loop) -> Adapter:
    manager = loop.mgr
    return BridgeAdapter(loop, manager) if isinstance(manager, LinuxBridgeMixin) else Adapter(loop)
