"""A device scanner for L2 agents that is fed by netlink."""

from scanner.devices import DeviceScanner
from scanner.diff import DeviceInfo, diff_devices
from scanner.errors import ScannerError
from scanner.link import Link
from scanner.scans import Changes

__version__ = "0.1.0"
__all__ = ["Changes", "DeviceInfo", "DeviceScanner", "Link", "ScannerError", "diff_devices"]
