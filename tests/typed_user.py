"""A user's program, for mypy alone. An `ignore` that is not needed fails the check too."""

from scanner import Changes, DeviceScanner, Link
from scanner.testing import FakeNamespace


def scans(devices: DeviceScanner) -> set[str]:
    info = devices.scan_devices()
    info["added"].add(7)  # type: ignore[arg-type]
    return info["added"]


def loop() -> Link:
    for changes in DeviceScanner(key="mac", netns=FakeNamespace(), also_report=["carrier"]):
        return changes.removed_links["tap0"]
    raise LookupError


async def async_loop(devices: DeviceScanner) -> Changes:
    async for changes in devices:
        return changes
    raise LookupError


def mistakes() -> None:
    DeviceScanner(key="ifindex")  # type: ignore[arg-type]
    DeviceScanner(also_report=["speed"])  # type: ignore[list-item]
