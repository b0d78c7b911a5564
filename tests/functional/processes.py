"""The command, run as an operator runs it."""

import json
import os
import signal
import subprocess
import sys
import threading

from scanner import ScannerError
from scanner.agent import control
from tests.helpers import PATIENCE, ROOT, until, write_ports

L2_SCANNER = [sys.executable, "-m", "scanner"]


def run(*args, program=L2_SCANNER, **how):
    command = [*program, *map(str, args)]
    how = {"capture_output": True, "text": True, "timeout": 3 * PATIENCE, "cwd": ROOT, **how}
    return subprocess.run(command, check=False, **how)


def python(code, **how):
    result = run(code, program=[sys.executable, "-c"], **how)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Command:
    """A running command whose output lines pile up in `out` and `err`."""

    def __init__(self, *args, env=None):
        self.process = subprocess.Popen(
            [*L2_SCANNER, *map(str, args)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env={**os.environ, **(env or {})},
        )
        self.out, self.err = [], []
        pairs = (self.process.stdout, self.out), (self.process.stderr, self.err)
        self._readers = [threading.Thread(target=self._read, args=pair) for pair in pairs]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _read(stream, lines):
        with stream:
            for line in stream:
                lines.append(line.rstrip("\n"))

    def logged(self, text):
        return any(text in line for line in self.err)

    def end(self, how=None):
        if how:
            self.process.send_signal(how)
        code = self.process.wait(PATIENCE)
        for reader in self._readers:
            reader.join()
        return code

    def close(self):
        self.end(signal.SIGKILL)


class Daemon:
    """`l2-scanner agent` with its files in one folder."""

    def __init__(self, folder):
        self.config = folder / "agent.conf"
        self.ports_file = folder / "ports.json"
        self.events_file = folder / "events.jsonl"
        self.state_file = folder / "state" / "state.db"
        self.command = None
        self._seen = 0
        self.configure()
        self.bind()

    def configure(self, tail="", **options):
        files = {name: getattr(self, name) for name in ("ports_file", "events_file", "state_file")}
        lines = [
            f"{key} = {value}\n" for key, value in {**files, **options}.items() if value is not None
        ]
        self.config.write_text("[scanner]\n" + "".join(lines) + tail)

    def bind(self, *ports):
        write_ports(self.ports_file, ports)

    def start(self, env=None, patience=PATIENCE):
        command = self.command = Command("agent", "--config-file", self.config, env=env)
        until(lambda: command.logged("Started") or command.process.poll() is not None, patience)
        assert self.command.process.poll() is None, self.command.err

    def stop(self, how=signal.SIGTERM):
        return self.command.end(how)

    def signal(self, how):
        self.command.process.send_signal(how)

    def reload(self):
        def reloads():
            return sum("Reload:" in line for line in self.command.err)

        before = reloads()
        self.signal(signal.SIGHUP)
        until(lambda: reloads() > before)

    def run(self, command, *args):
        return run(command, "--config-file", self.config, *args)

    def status(self):
        return control.ask(self.state_file, {"ask": "status"}, PATIENCE)

    def settle(self):
        """Return once the agent has acted on all that happened, and its sinks have it."""
        control.ask(self.state_file, {"ask": "position", "timeout": PATIENCE}, PATIENCE)
        until(lambda: not any(sink["backlog"] for sink in self.status()["sinks"]))

    def events(self):
        text = self.events_file.read_text() if self.events_file.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def news(self):
        """Return the events since the last call, as (device, event, reason)."""
        self.settle()
        fresh = {event["seq"]: event for event in self.events() if event["seq"] > self._seen}
        self._seen = max(fresh, default=self._seen)
        return [(event["device"], event["event"], event["reason"]) for event in fresh.values()]

    def is_up(self):
        try:
            return self.status()["running"]
        except ScannerError:
            return False

    def close(self):
        if self.command:
            self.command.close()
