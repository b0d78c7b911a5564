"""The launchers: the stock agents' own `main()`, on our loop."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import sys
from types import SimpleNamespace
from typing import Any, NoReturn

from scanner.core.errors import ConfigError, ScannerError
from scanner.core.text import describe


def linuxbridge() -> None:
    _launch("linuxbridge")


def macvtap() -> None:
    _launch("macvtap")


def stop_privsep() -> None:
    """End this process's privsep daemons; the next privileged call starts a new one.

    Without eventlet, oslo.service runs the loop in a forked child. The child has no
    thread that reads the replies of its parent's daemon, and would wait for ever.
    """
    from neutron import privileged

    for context in vars(privileged).values():
        if type(context).__name__ == "PrivContext":
            context.stop()


def _mutate_config_on_sighup() -> None:
    """Neutron asks for that, but oslo.service 4.3 does not pass it on to cotyledon.

    The files would be read again, and a changed `debug` would have no effect.
    """
    from cotyledon import oslo_config_glue

    oslo_config_glue.setup = functools.partial(oslo_config_glue.setup, reload_method="mutate")


def _launch(agent: str) -> None:
    binary = f"neutron-{agent}-agent"
    entry = _stock_entry(binary, agent)
    # Only now, since the stock module may first have to apply eventlet's patches.
    from oslo_log import handlers

    from scanner.neutron.takeover import take_over

    # Default config files and the log file are named after the binary.
    sys.argv[0] = os.path.join(os.path.dirname(sys.argv[0]), binary)
    handlers._get_binary_name = lambda: binary
    stock_launch = entry.agent_main.service.launch

    def launch(conf: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            take_over(loop)
        except ScannerError as error:
            _exit(agent, str(error), 2 if isinstance(error, ConfigError) else 1)
        if "eventlet" not in entry.__name__:
            stop_privsep()
            _mutate_config_on_sighup()
        return stock_launch(conf, loop, *args, **kwargs)

    entry.agent_main.service = SimpleNamespace(launch=launch)
    entry.main()


def _stock_entry(binary: str, agent: str) -> Any:
    """Import the module behind Neutron's own command, which may apply eventlet's patches."""
    try:
        neutron = importlib.metadata.distribution("neutron")
    except importlib.metadata.PackageNotFoundError:
        _exit(agent, f"Neutron is not installed for {sys.executable}; install l2-scanner beside it")
    entry = next((point for point in neutron.entry_points if point.name == binary), None)
    if entry is None:
        _exit(agent, f"Neutron {neutron.version} has no {agent} agent")
    try:
        return importlib.import_module(entry.module)
    except ImportError as error:
        _exit(agent, f"Neutron {neutron.version} cannot be imported: {describe(error)}")


def _exit(agent: str, message: str, code: int = 1) -> NoReturn:
    print(f"l2-scanner-{agent}-agent: {message}", file=sys.stderr)
    sys.exit(code)
