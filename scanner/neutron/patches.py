"""Everything that this package changes in another project, or reads without a public way.

For as long as the process lives:

- `takeover` changes the classes of the stock loop and of its manager. Neutron's
  `main()` names both outright, and they call `super(Name, self)`, so the names
  must stay as they are.
- The mixin overrides two private methods of the loop in `_common_agent`, as it has
  no public step for one device or for the heartbeat.
- `linuxbridge` overrides the manager's private `_set_tap_mtu`, to leave out a call
  that would change nothing.
- `extension` finds the loop through the RPC server's first endpoint, since
  Neutron gives an extension no reference to it.
- `sleeper` wraps the RPC endpoint's methods, to wake the loop. The sets that they
  fill are replaced on each read, so a set cannot signal.
- `launch` gives the agent's module its own `service.launch`, to get at the loop
  before it starts, and replaces oslo.log's `_get_binary_name`, so that the log
  file keeps the stock agent's name.

For one call, with the helpers below:

- `wiring` and `unplugging` observe `plug_interface` and the plugin's RPCs, since the
  stock loop drops their results and errors.
- `batch` narrows the arguments of `setup_port_filters` to the devices whose
  filters have not been set ahead of their batch.
- `unplugging` skips `remove_devices_filter` and `delete_arp_spoofing_protection` in
  the stock `treat_devices_removed`. `batch` calls them some seconds later.
- `wiring` divides `get_devices_details_list` into parts, and holds back a device's
  report with the calls that follow it. `unplugging` sends its report ahead of the
  stock removal. The stock steps have no other way to keep several RPCs in flight.
- `wiring` skips the loop's private `_clean_network_ports` for a new device, as it
  searches all ports for one that cannot be there.
- `ebtables` replaces the `ebtables` function of `arp_protect`, to collect its commands.

Other threads still get the real method meanwhile.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass
class Call:
    """How the last call to an observed method ended."""

    happened: bool = False
    result: Any = None
    error: Exception | None = None


@contextlib.contextmanager
def observed(owner: object, method: str) -> Iterator[Call]:
    real, call = getattr(owner, method), Call()

    def observer(*args: Any, **kwargs: Any) -> Any:
        call.happened = True
        try:
            call.result = real(*args, **kwargs)
        except Exception as error:
            call.error = error
            raise
        return call.result

    with replaced(owner, method, observer):
        yield call


@dataclasses.dataclass
class HeldCalls:
    report: Callable[[], Any] | None = None
    after_it: list[Callable[[], Any]] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def holding_the_report(loop: Any, held: HeldCalls) -> Iterator[None]:
    """Hold back a device's status report, and the calls to extensions and listeners after it."""

    def hold(owner: object, method: str) -> contextlib.AbstractContextManager[None]:
        real = getattr(owner, method)

        def stand_in(*args: Any, **kwargs: Any) -> None:
            call = functools.partial(real, *args, **kwargs)
            if held.report is not None:
                held.after_it.append(call)
            elif method.startswith("update_device_"):
                held.report = call
            else:
                call()

        return replaced(owner, method, stand_in)

    with (
        hold(loop.plugin_rpc, "update_device_up"),
        hold(loop.plugin_rpc, "update_device_down"),
        hold(loop.ext_manager, "handle_port"),
        hold(callback_registry(), "publish"),
    ):
        yield


def callback_registry() -> Any:
    from neutron_lib.callbacks import registry

    return registry


def skipped(owner: object, method: str) -> contextlib.AbstractContextManager[None]:
    return replaced(owner, method, lambda *args, **kwargs: None)


@contextlib.contextmanager
def replaced(owner: object, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    real = getattr(owner, method)
    inherited = method not in vars(owner) and hasattr(type(owner), method)
    thread = threading.get_ident()

    def on_this_thread(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else real)(*args, **kwargs)

    setattr(owner, method, on_this_thread)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, method)
        else:
            setattr(owner, method, real)
