"""`agent`, and `check-config`, which makes the same checks."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path

from scanner.agent import Agent, PortsFile, statefile
from scanner.cli import systemd
from scanner.cli.supervisor import Supervisor
from scanner.cli.terminal import set_up_logging
from scanner.config import loading, novaconfig, options
from scanner.config.loading import Config
from scanner.config.options import GROUP
from scanner.core.errors import ConfigError
from scanner.core.text import and_so, describe, printable
from scanner.netlink.namespace import inside
from scanner.notify import JsonLinesSink, Sink

LOG = logging.getLogger(__name__)

Sinks = dict[str, tuple[object, Sink]]  # name -> the settings it was made from, and the sink


def check_config(config: Config, args: argparse.Namespace) -> int:
    sinks, file = _check(config), _ports_file(config)
    ports = None if file is None else file.read()
    statefile.load(Path(config.scanner.state_file).resolve())
    print(f"Config files: {printable(', '.join(config.files)) or 'none'}")
    for option in options.OPTIONS:
        print(f"{option.name} = {printable(options.show(config.scanner[option.name]))}".rstrip())
    print(f"The Nova sink is {'on' if 'nova' in sinks else 'off'}.")
    print("The agent will only observe." if ports is None else f"Bound ports: {len(ports)}.")
    return 0


def run_agent(config: Config, args: argparse.Namespace) -> int:
    supervisor = Supervisor(signal.SIGHUP)
    sinks = _check(config)
    with Agent(
        **config.scope,
        **config.tuning,
        ports=_ports_file(config),
        state_file=config.scanner.state_file,
    ) as agent:
        if port := config.scanner.metrics_port:
            from scanner.cli import metrics  # an extra

            metrics.serve(agent.status, config.scanner.metrics_host, port)
        daemon = _Daemon(agent, config, args)
        daemon.set_sinks(sinks)
        supervisor.start(agent)

        def catch_up() -> bool:
            """Wait for the loop, with an ear for signals; false on a stop."""
            while not supervisor.stopping and not agent.flush(0.5, sinks=False):
                daemon.reload_if(supervisor.wait(0))
            return not supervisor.stopping

        if catch_up():
            LOG.info("Started, %s", "wiring" if config.scanner.ports_file else "only observing")
            systemd.notify("READY=1")
        interval = systemd.watchdog_interval()
        while not supervisor.stopping:
            daemon.reload_if(supervisor.wait(interval))
            if interval and catch_up():  # the ping vouches for the loop, not for this thread
                systemd.notify("WATCHDOG=1")
        systemd.notify("STOPPING=1")
    LOG.info("Stopped; every link is left as it is")
    return 0


class _Daemon:
    def __init__(self, agent: Agent, config: Config, args: argparse.Namespace) -> None:
        self._agent = agent
        self._at_start = self._config = config
        self._args = args
        self._sinks: dict[str, tuple[object, Callable[[], None]]] = {}

    def set_sinks(self, sinks: Sinks) -> None:
        for name, (settings, remove) in list(self._sinks.items()):
            if name not in sinks or sinks[name][0] != settings:
                remove()
                del self._sinks[name]
        for name, (settings, sink) in sinks.items():
            if name not in self._sinks:
                self._sinks[name] = settings, self._agent.add_sink(sink, name)
        if "nova" not in sinks:
            self._agent.forget_sink("nova")

    def reload_if(self, signals: set[int]) -> None:
        if signal.SIGHUP not in signals:
            return
        try:
            notice = self._reload()
        except Exception as error:  # no config file may end a running agent
            notice = and_so(describe(error), "keeping the old settings")
        self._agent.notices["reload"] = notice
        LOG.log(logging.ERROR if notice else logging.INFO, "Reload: %s", notice or "done")
        self._agent.retry_now()

    def _reload(self) -> str:
        config = loading.load(self._args.sources, self._args.log_flags)
        sinks, file = _check(config), _ports_file(config)
        was, now = self._at_start.scanner, config.scanner
        if bool(was.ports_file) != bool(now.ports_file):
            raise ConfigError("setting or unsetting ports_file needs a restart")
        if file is not None and file.path != self._config.scanner.ports_file:
            file.read()  # a mistyped path must not end the following of the old file
        set_up_logging(config, quiet=False)
        self._config = config
        self._agent.tune(**config.tuning)
        self.set_sinks(sinks)
        if file is not None:
            self._agent.set_ports(file)
        stuck = [name for name in options.NEED_RESTART if was[name] != now[name]]
        return f"a change of {', '.join(stuck)} needs a restart" if stuck else ""


def _ports_file(config: Config) -> PortsFile | None:
    path = config.scanner.ports_file
    return PortsFile(path, config.scanner.host) if path else None


def _check(config: Config) -> Sinks:
    """Check what the options point at, and return the sinks, not yet started."""
    settings = config.scanner
    try:
        inside(settings.netns, lambda: None)
    except ConfigError as error:
        raise config.problem(GROUP, "netns", str(error)) from None
    for name in ("state_file", "events_file"):
        if settings[name] and (cause := _unwritable(settings[name], name == "state_file")):
            raise config.problem(GROUP, name, f"{name} {settings[name]}: {cause}")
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
