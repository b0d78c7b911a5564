"""The stock agents' own `main()`, with the mixins put in."""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
import os
import sys
from types import SimpleNamespace
from typing import Any, NoReturn

from scanner.core.text import describe
from scanner.neutron import ScannerLoopMixin, ScannerManagerMixin


def linuxbridge() -> None:
    _launch("linuxbridge", "tap", "name")


def macvtap() -> None:
    _launch("macvtap", "macvtap", "mac")


def _launch(agent: str, prefix: str, key: str) -> None:
    binary = f"neutron-{agent}-agent"
    entry = _stock_entry(binary, agent)
    stock = entry.agent_main

    # Default config files and the log file are named after the binary.
    from oslo_log import handlers

    sys.argv[0] = os.path.join(os.path.dirname(sys.argv[0]), binary)
    handlers._get_binary_name = lambda: binary

    loop_class = type("ScannerAgentLoop", (ScannerLoopMixin, stock.ca.CommonAgentLoop), {})
    launch = stock.service.launch

    def make_loop(manager: Any, *args: Any) -> Any:
        settings = _settings(agent)
        attributes = {"scanner_prefixes": (prefix,), "scanner_key": key}
        # main() names its manager class outright, and that class calls
        # super(Name, self), so the name must stay and the instance changes.
        manager.__class__ = type(
            f"Scanner{type(manager).__name__}", (ScannerManagerMixin, type(manager)), attributes
        )
        manager.scanner_receive_buffer = settings.pop("receive_buffer")
        loop = loop_class(manager, *args)
        for name, value in settings.items():
            setattr(loop, f"scanner_{name}", value)
        return loop

    def launch_without_fork(*args: Any, **kwargs: Any) -> Any:
        # Forked by oslo.service's threading backend, the agent hangs in privsep.
        if "no_fork" in inspect.signature(launch).parameters:
            kwargs["no_fork"] = True
        return launch(*args, **kwargs)

    stock.ca = SimpleNamespace(CommonAgentLoop=make_loop)
    stock.service = SimpleNamespace(launch=launch_without_fork)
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


def _settings(agent: str) -> dict[str, Any]:
    from oslo_config import cfg

    from scanner.config import options

    names = "receive_buffer", "max_attempts", "retry_delay", "cooldown"
    cfg.CONF.register_opts([opt for opt in options.OPTIONS if opt.name in names], options.GROUP)
    try:
        return {name: cfg.CONF[options.GROUP][name] for name in names}
    except (cfg.Error, ValueError) as error:
        _exit(agent, describe(error), 2)


def _exit(agent: str, message: str, code: int = 1) -> NoReturn:
    print(f"l2-scanner-{agent}-agent: {message}", file=sys.stderr)
    sys.exit(code)
