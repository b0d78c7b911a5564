"""Puts the mixins into a stock agent. The extension and the launchers both come here."""

from __future__ import annotations

import gc
from typing import Any

from scanner.core.errors import ScannerError
from scanner.devices import DeviceScanner
from scanner.neutron import settings
from scanner.neutron.linuxbridge.manager import LinuxBridgeMixin
from scanner.neutron.loop import OVERRIDES, ScannerLoopMixin
from scanner.neutron.manager import ScannerManagerMixin

# Only these exact classes: a subclass may choose its devices in a way that our mixins would undo.
_STOCK_LOOP = "CommonAgentLoop"
_STOCK_MANAGERS = {
    "LinuxBridgeManager": {"scanner_prefixes": ("tap",), "scanner_key": "name"},
    "MacvtapManager": {"scanner_prefixes": ("macvtap",), "scanner_key": "mac"},
}


def take_over(loop: Any) -> None:
    """Make `loop` ours, unless it is already. On a `ScannerError` nothing has changed."""
    if isinstance(loop, ScannerLoopMixin):
        return
    loop_name, manager_name = type(loop).__name__, type(getattr(loop, "mgr", None)).__name__
    if loop_name != _STOCK_LOOP or manager_name not in _STOCK_MANAGERS:
        raise ScannerError(
            f"it knows Neutron's linuxbridge and macvtap agents, and this is a {loop_name} "
            f"with a {manager_name}"
        )
    if missing := [name for name in OVERRIDES if not hasattr(loop, name)]:
        raise ScannerError(f"the loop of this Neutron release has no {', '.join(missing)}")
    options = settings.read()
    DeviceScanner().close()  # it raises if netlink is not allowed here

    scope = {**_STOCK_MANAGERS[manager_name], "scanner_receive_buffer": options["receive_buffer"]}
    tuning = {f"scanner_{name}": options[name] for name in settings.RETRY_OPTIONS}
    tuning.update(_scanner_max_rpcs=options["max_rpcs"], _scanner_repairs=options["repair"])
    tuning.update(_scanner_looks_for_damage=True)
    bases: tuple[type, ...] = ScannerManagerMixin, type(loop.mgr)
    if manager_name == "LinuxBridgeManager":
        bases = LinuxBridgeMixin, *bases
    loop.mgr.__class__ = type(f"Scanner{manager_name}", bases, scope)
    loop.__class__ = type("ScannerAgentLoop", (ScannerLoopMixin, type(loop)), tuning)
    # Each full garbage collection would stop the loop to go through all that Neutron has imported.
    gc.freeze()
