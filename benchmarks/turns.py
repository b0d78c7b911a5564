"""Lets Neutron's agents take turns on one stack, and shows each figure's median and range."""

import collections
import contextlib
import os
import statistics
import subprocess
import time
from unittest import mock

import psutil

from benchmarks import measure
from tests.helpers import ROOT
from tests.neutron.stack import L2POPULATION, running

RPC_WORKERS = 2
# The last two let a benchmark count the calls for security groups, and see the longest steps.
LEVELS = [
    *("amqp=WARN", "stevedore=WARN"),
    "neutron.api.rpc.handlers.securitygroups_rpc=DEBUG",
    "scanner.neutron.common.activity=DEBUG",
]
AGENT_SETTINGS = f"[DEFAULT]\ndefault_log_levels = {','.join(LEVELS)}\n"
SETTLING = 70  # seconds, until the checks that follow the last change have run
IDLE = 156  # seconds: three of the longest period at which the agent looks at anything


class Turns:
    def __init__(self, stack, count, beside, extensions=()):
        self.stack, self.count, self.extensions = stack, count, list(extensions)
        self.figures = collections.defaultdict(lambda: collections.defaultdict(list))
        self.agents = {"stock": None, "ours": ROOT}
        if beside:
            self.agents[beside] = stack.folder / "beside"
            self.agents[beside].mkdir()
            archive = subprocess.check_output(["git", "archive", beside, "scanner"], cwd=ROOT)
            subprocess.run(["tar", "x"], input=archive, cwd=self.agents[beside], check=True)

    def __iter__(self):
        """Yield each agent's name, `count` times over."""
        for _ in range(self.count):
            yield from self.agents

    def start(self, agent):
        path = self.agents[agent]
        with mock.patch.dict(os.environ, {"PYTHONPATH": str(path or "")}):
            extensions = self.extensions + (["l2_scanner"] if path else [])
            self.stack.start_agent(extensions=extensions, settings=AGENT_SETTINGS)

    def note(self, agent, figures):
        print(agent, {what: round(value, 2) for what, value in figures.items()}, flush=True)
        for what, value in figures.items():
            self.figures[what][agent].append(value)

    def agent_cpu(self):
        """Return the CPU seconds of the agent itself, and of privsep with all that it has run."""
        agent = self.stack.processes["agent"]
        own = measure.cpu_seconds(agent.pid)
        helpers = sum(psutil.Process(agent.pid).cpu_times()[2:4])
        for process in psutil.process_iter(["cmdline"]):
            if process.pid != agent.pid and str(agent.args[-1]) in (process.info["cmdline"] or ()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    helpers += sum(process.cpu_times()[:4])
        return own, helpers

    def share_of_a_core(self, action):
        return measure.share_of_a_core(lambda: sum(self.agent_cpu()), action)

    def idle_share(self):
        time.sleep(SETTLING)
        return self.share_of_a_core(lambda: time.sleep(IDLE))

    def rest(self):
        """Wait until the agent has run nothing for longer than a poll."""
        last = -1
        while (used := sum(self.agent_cpu())) > last + 0.15:
            last = used
            time.sleep(2.3)

    def median(self, what, agent):
        return statistics.median(self.figures[what][agent])

    def target(self, what, most):
        """Return the row for `show_targets` that holds ours to `most` times the stock agent's."""
        stock, ours = self.median(what, "stock"), self.median(what, "ours")
        return what, f"{ours / stock:.2f} of stock's", str(most), ours <= most * stock

    def show(self, title):
        if not self.figures:
            return
        rows = []
        for what, by_agent in self.figures.items():
            stock, ours = (statistics.median(by_agent[name]) for name in ("stock", "ours"))
            cells = (measure.median_and_range(by_agent[name]) for name in self.agents)
            rows.append((what, *cells, f"{ours / stock:.2f}" if stock else ""))
        measure.show(f"{title}, over {self.count} turns", ("", *self.agents, "ours/stock"), rows)
        self.figures.clear()


@contextlib.contextmanager
def taking_turns(options, more_settings="", extensions=()):
    """VXLAN, l2population and two RPC workers, with Neutron's default timings."""
    settings = f"{L2POPULATION}[DEFAULT]\nrpc_workers = {RPC_WORKERS}\n{more_settings}"
    with measure.scratch() as folder, running(folder, settings=settings) as stack:
        turns = Turns(stack, options.turns, options.beside, extensions)
        turns.start("stock")  # a port is bound only to a host that has an agent
        yield turns
