"""What link changes between two scans mean to the loop."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from scanner.core.link import Link
from scanner.core.text import describe, printable
from scanner.devices import LoopScanner
from scanner.neutron.common.interfaces import Details, Loop
from scanner.neutron.pipeline.adapters import Adapter

LOG = logging.getLogger(__name__)


class DeviceWatch:
    """The one consumer of the manager's scanner. Without a scanner it knows only the stamps.

    It says when to scan. What goes into the backlog is decided by the loop's
    `scan_devices` alone, which asks the manager, as a subclass may override both.
    """

    def __init__(
        self,
        loop: Loop,
        adapter: Adapter,
        update: Callable[[list[str]], None],
    ) -> None:
        """`update` puts devices in the backlog."""
        self._stamps: Mapping[str, Any] = {}  # of the last scan
        self._loop = loop
        self._adapter = adapter
        self._update = update
        self._needs_scan = False
        self._came: set[str] = set()
        self._updated: set[str] = set()
        self._seen_up: set[str] = set()
        self._admin_down: set[str] = set()

    @property
    def scanner(self) -> LoopScanner | None:
        return self._adapter.scanner

    def read(self) -> bool:
        """Take in the scanner's changes, and tell whether any since the last scan need one.

        It also sets an admin-down port's link down again.
        """
        if (scanner := self.scanner) is None:
            return False
        changes = scanner.scan_changes()
        self._needs_scan |= bool(changes.added or changes.updated or changes.removed)
        self._came |= changes.added
        # The scan finds the re-created ones again, by their stamps.
        self._updated |= changes.updated - changes.replugged
        for device in changes.removed | changes.replugged:
            self._seen_up.discard(device)
            self._admin_down.discard(device)
        for device, link in changes.links.items():
            if device in self._admin_down:
                self._set_down_again(device, link)
            elif link.up:
                self._seen_up.add(device)
        return self._needs_scan

    def begin_scan(self) -> set[str]:
        """Return the devices that were marked, or that existed while netlink events were lost."""
        self.read()
        updated = self._updated
        self._updated, self._came, self._needs_scan = set(), set(), False
        return updated

    def end_scan(self, stamps: Mapping[str, Any]) -> None:
        self._stamps = stamps
        self.read()  # or a change that the scan has seen would be taken for a later one

    def came_since_scan(self) -> set[str]:
        self.read()
        return self._came

    def take_going(self, devices: Collection[str]) -> set[str]:
        """Return those of `devices` that the next scan may find gone or re-created.

        One whose link has only gone down is returned once, and not at the next call.
        """
        manager = self._loop.mgr
        stamps = manager.get_devices_modified_timestamps(set(devices))
        going = {device for device in devices if stamps.get(device) != self._stamps.get(device)}
        if unstamped := {device for device in devices if stamps.get(device, 0) is None}:
            going |= unstamped.difference(manager.get_all_devices())
        if (scanner := self.scanner) is not None:
            # A delete starts by setting the link down.
            links = scanner.links_now(self._seen_up.intersection(devices))
            went_down = {device for device, link in links.items() if not link.up}
            self._seen_up -= went_down
            going |= went_down
        return going

    def note_details(self, details: Details) -> None:
        """Take the server's word on a device that is about to be wired."""
        device = details["device"]
        if details.get("admin_state_up", True) or self.scanner is None:
            self._admin_down.discard(device)
        else:
            self._admin_down.add(device)
            self._seen_up.discard(device)

    def _set_down_again(self, device: str, link: Link) -> None:
        """libvirt sets a tap up as its last step, which may come after we set it down."""
        if not link.up:
            return
        try:
            self._loop.mgr.ensure_port_admin_state(device, False)
        except Exception as error:
            LOG.warning("Cannot set %s down again: %s", printable(device), describe(error))
            self._update([device])
