"""`ScannerManagerMixin`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

from scanner.devices import LoopScanner


class ScannerManagerMixin:
    """Goes before a manager, and answers its questions about devices from netlink."""

    scanner_prefixes: tuple[str, ...] | None = ("tap",)
    scanner_key = "name"  # or "mac"
    scanner_receive_buffer: int | None = None

    __scanner: tuple[int, LoopScanner] | None = None

    @property
    def device_scanner(self) -> LoopScanner:
        """Opened on first use in each process, as the service may fork after `__init__`."""
        if self.__scanner is None or self.__scanner[0] != os.getpid():
            # Made here, so that it is green if eventlet has patched meanwhile.
            with vars(self).setdefault("_scanner_lock", threading.Lock()):
                if self.__scanner is None or self.__scanner[0] != os.getpid():
                    self.__scanner = os.getpid(), self.__open()
        return self.__scanner[1]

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
            receive_buffer=self.scanner_receive_buffer,
            background=True,
        )
