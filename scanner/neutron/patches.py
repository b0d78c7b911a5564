"""Everything that this package changes in another project, or reads without a public way.

For as long as the process lives:

- `takeover` changes the classes of the stock loop and of its manager. Neutron's
  `main()` names both outright, and they call `super(Name, self)`, so the names
  must stay as they are.
- The mixin overrides two private methods of the loop in `_common_agent`, as it has
  no public step for one device or for the heartbeat.
- `extension` finds the loop through the RPC server's first endpoint, since
  Neutron gives an extension no reference to it.
- `sleeper` wraps the RPC endpoint's methods, to wake the loop. The sets that they
  fill are replaced on each read, so a set cannot signal.
- `launch` gives the agent's module its own `service.launch`, to get at the loop
  before it starts, and replaces oslo.log's `_get_binary_name`, so that the log
  file keeps the stock agent's name.

For one call, with the helpers below:

- `batch` observes `plug_interface` and the plugin's RPCs, since the stock loop
  drops their results and errors.
- `batch` narrows the arguments of `setup_port_filters` to the devices whose
  filters have not been set ahead of their batch.
- `batch` skips `remove_devices_filter` and `delete_arp_spoofing_protection` in
  the stock `treat_devices_removed`, and calls them itself some seconds later.
"""

from __future__ import annotations

import contextlib
import dataclasses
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


def skipped(owner: object, method: str) -> contextlib.AbstractContextManager[None]:
    return replaced(owner, method, lambda *args, **kwargs: None)


@contextlib.contextmanager
def replaced(owner: object, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    real = getattr(owner, method)
    inherited = method not in vars(owner) and hasattr(type(owner), method)
    setattr(owner, method, stand_in)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, method)
        else:
            setattr(owner, method, real)
