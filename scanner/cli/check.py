"""`check-config`, and the same checks for `agent` at its start and at a reload."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import socket
from pathlib import Path

from scanner.agent import PortsFile, control
from scanner.agent.agent import LEAST_PATIENCE
from scanner.agent.journal import statefile
from scanner.cli.terminal import set_up_logging
from scanner.config import novaconfig, options
from scanner.config.loading import Config
from scanner.config.options import GROUP
from scanner.core.errors import ConfigError, ScannerError
from scanner.core.scope import Scope
from scanner.core.text import describe, listing, printable
from scanner.netlink.namespace import inside
from scanner.notify import JsonLinesSink, Sink

Sinks = dict[str, tuple[object, Sink]]  # name -> the settings it was made from, and the sink


def check_config(config: Config, args: argparse.Namespace) -> int:
    sinks, file = check(config), ports_file(config)
    ports = None if file is None else file.read()
    state_file = Path(config.scanner.state_file).resolve()
    damaged = statefile.damaged_events(state_file)
    _try_logging(config)
    _try_metrics(config, state_file)
    print(f"Config files: {printable(', '.join(config.files)) or 'none'}")
    for option in options.OPTIONS:
        print(f"{option.name} = {printable(options.show(config.scanner[option.name]))}".rstrip())
    scope = Scope(config.scope["prefixes"])
    if hidden := [
        port.device
        for port in ports or ()
        if not port.other_back_end and not scope.takes_name(port.device.encode())
    ]:
        print(f"These ports will fail, as no prefix covers their devices: {listing(hidden)}")
    print(f"The Nova sink is {'on' if 'nova' in sinks else 'off'}.")
    print("The agent will only observe." if ports is None else f"Bound ports: {len(ports)}.")
    if damaged:
        raise ScannerError(statefile.describe_damage(state_file, damaged))
    return 0


def _try_logging(config: Config) -> None:
    """Set up the agent's logging, but make no log file: it would belong to this user."""
    if config.conf.log_file or config.conf.log_dir:
        config.conf.set_override("log_dir", None)
        config.conf.set_override("log_file", os.devnull)
    set_up_logging(config, quiet=False)


def _try_metrics(config: Config, state_file: Path) -> None:
    host, port = config.scanner.metrics_host, config.scanner.metrics_port
    if not port:
        return
    with contextlib.suppress(ScannerError):
        control.ask(state_file, {"ask": "status"}, LEAST_PATIENCE)
        port = 0  # the running agent may hold it
    try:
        family, *_, address = socket.getaddrinfo(host, port, flags=socket.AI_PASSIVE)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        cause = f"cannot serve metrics on {host} port {config.scanner.metrics_port}"
        raise config.problem(GROUP, "metrics_port", f"{cause}: {describe(error)}") from None


def ports_file(config: Config) -> PortsFile | None:
    path = config.scanner.ports_file
    return PortsFile(path, config.scanner.host) if path else None


def check(config: Config) -> Sinks:
    """Check what the options point at, and return the sinks, not yet started."""
    settings = config.scanner
    try:
        inside(settings.netns, lambda: None)
    except ConfigError as error:
        raise config.problem(GROUP, "netns", str(error)) from None
    for name in ("state_file", "events_file"):
        if settings[name] and (cause := _unwritable(settings[name], name == "state_file")):
            raise config.problem(GROUP, name, f"{name} {settings[name]}: {cause}")
    lock = f"{os.path.realpath(settings.state_file)}.lock"
    if os.path.exists(lock) and (os.path.isdir(lock) or not os.access(lock, os.R_OK)):
        raise config.problem(GROUP, "state_file", f"cannot open {lock}; delete it")
    if config.conf.log_file or config.conf.log_dir:
        path = os.path.join(config.conf.log_dir or "", config.conf.log_file or "agent.log")
        if cause := _unwritable(os.path.abspath(path), False):
            key = "log_file" if config.conf.log_file else "log_dir"
            raise config.problem("DEFAULT", key, f"cannot log to {path}: {cause}")
    if settings.metrics_port and not importlib.util.find_spec("prometheus_client"):
        cause = 'metrics need prometheus-client: install the "metrics" extra'
        raise config.problem(GROUP, "metrics_port", cause)
    sinks: Sinks = {"events": (settings.events_file, JsonLinesSink(settings.events_file))}
    if nova := novaconfig.make_sink(config):
        sinks["nova"] = novaconfig.settings(config), nova
    return sinks


def _unwritable(path: str, makes_folders: bool) -> str | None:
    if os.path.isdir(path):
        return "it is a directory"
    if not os.path.exists(path):
        path = os.path.dirname(path)
        while makes_folders and not os.path.exists(path):
            path = os.path.dirname(path)
        if not os.path.isdir(path):
            return f"{path} {'is not a directory' if os.path.exists(path) else 'does not exist'}"
    return None if os.access(path, os.W_OK) else f"no permission to write to {path}"
