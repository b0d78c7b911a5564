"""`agent`: the daemon, and its reload."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable

from scanner.agent import Agent
from scanner.cli import systemd
from scanner.cli.check import Sinks, check, ports_file
from scanner.cli.supervisor import Supervisor
from scanner.cli.terminal import set_up_logging
from scanner.config import loading, options
from scanner.config.loading import Config
from scanner.core.errors import ConfigError
from scanner.core.text import and_so, describe

LOG = logging.getLogger(__name__)


def run_agent(config: Config, args: argparse.Namespace) -> int:
    supervisor: Supervisor = args.supervisor
    sinks = check(config)
    with Agent(
        **config.scope,
        **config.tuning,
        ports=ports_file(config),
        state_file=config.scanner.state_file,
    ) as agent:
        if port := config.scanner.metrics_port:
            from scanner.cli import metrics  # an extra

            metrics.serve(agent.status, config.scanner.metrics_host, port)
        reloader = _Reloader(agent, config, args)
        reloader.set_sinks(sinks)
        supervisor.start(agent)

        def flush() -> bool:
            """Wait for the loop while still serving signals; False on a stop."""
            while not supervisor.stopping and not agent.flush(0.5, sinks=False):
                reloader.reload_if(supervisor.wait(0))
            return not supervisor.stopping

        if flush():
            LOG.info("Started, %s", "wiring" if config.scanner.ports_file else "only observing")
            systemd.notify("READY=1")
        interval = systemd.watchdog_interval()
        while not supervisor.stopping:
            reloader.reload_if(supervisor.wait(interval))
            if interval and flush():  # the ping vouches for the loop, not for this thread
                systemd.notify("WATCHDOG=1")
        systemd.notify("STOPPING=1")
    LOG.info("Stopped; every link is left as it is")
    return 0


class _Reloader:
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

    def reload_if(self, wanted: bool) -> None:
        if not wanted:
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
        sinks, file = check(config), ports_file(config)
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
        ignored = [name for name in options.NEED_RESTART if was[name] != now[name]]
        return f"a change of {', '.join(ignored)} needs a restart" if ignored else ""
