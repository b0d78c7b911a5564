"""`ScannerManagerMixin`."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Literal

from scanner.devices import LoopScanner
from scanner.netlink.monitor import InMemory
from scanner.netlink.namespace import Netns


class ScannerManagerMixin:
    """Goes before a manager, and answers its questions about devices from netlink."""

    scanner_prefixes: tuple[str, ...] | None = ("tap",)
    scanner_key: Literal["name", "mac"] = "name"
    scanner_netns: Netns | InMemory = None
    scanner_receive_buffer: int | None = None

    __scanner: LoopScanner | None = None

    @property
    def device_scanner(self) -> LoopScanner:
        """Opened on first use, since the extension adds this mixin after `__init__` has run."""
        if self.__scanner is None:
            # Made here, so that it is green if eventlet has patched meanwhile.
            with vars(self).setdefault("_scanner_lock", threading.Lock()):
                self.__scanner = self.__scanner or self.__open()
        return self.__scanner

    @property
    def mac_device_name_mappings(self) -> dict[str, str]:
        """The macvtap manager's map, which is never stale here."""
        links = self.device_scanner.links_now().values()
        return {link.mac: link.name for link in links if link.mac}

    @mac_device_name_mappings.setter
    def mac_device_name_mappings(self, _: object) -> None:
        """The stock manager assigns an empty one."""

    def get_all_devices(self) -> set[str]:
        return self.device_scanner.get_all_devices()

    def get_devices_modified_timestamps(self, devices: Iterable[str]) -> dict[str, int | None]:
        return self.device_scanner.get_devices_modified_timestamps(devices)

    def __open(self) -> LoopScanner:
        # Unprivileged, the buffer is small, and the loop is away for seconds at a time.
        return LoopScanner(
            self.scanner_prefixes,
            self.scanner_key,
            self.scanner_netns,
            self.scanner_receive_buffer,
            background=True,
        )
