"""A device scanner for L2 agents that is fed by netlink."""

from scanner.core.diff import DeviceInfo, diff_devices
from scanner.core.errors import ScannerError
from scanner.core.link import Link
from scanner.core.scans import Changes
from scanner.devices import DeviceScanner

__version__ = "0.4.0"
__all__ = ["Changes", "DeviceInfo", "DeviceScanner", "Link", "ScannerError", "diff_devices"]
