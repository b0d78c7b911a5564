"""Runs an agent on a thread, and makes sure that a signal always ends it."""

from __future__ import annotations

import os
import select
import signal
import threading
import time

from scanner.agent import Agent
from scanner.wakeup import WakeupFd

_LONGEST_STOP = 5.0


class Supervisor:
    """Takes `signals`, which `main` has blocked in every thread. All but SIGHUP mean stop."""

    def __init__(self, signals: set[signal.Signals]) -> None:
        self.stopping = False
        self._reload = False
        self._crash: BaseException | None = None
        self._wakeup = WakeupFd()
        self._poller = select.poll()
        self._poller.register(self._wakeup, select.POLLIN)
        thread = threading.Thread(target=self._take, args=(signals,), name="signals", daemon=True)
        thread.start()

    def start(self, agent: Agent) -> None:
        def run() -> None:
            try:
                agent.run()
            except BaseException as error:
                self._crash = error
                self.stop()

        threading.Thread(target=run, name="l2-scanner-loop", daemon=True).start()

    def stop(self) -> None:
        """End the main thread's wait, from any thread."""
        self.stopping = True
        self._wakeup.set()

    def stop_with_stdout(self) -> None:
        """Stop when the reader of stdout leaves, without waiting for a write to fail."""
        self._poller.register(1, 0)

    def wait(self, timeout: float | None = None) -> bool:
        """Sleep until a signal or `timeout`, and tell whether a reload is wanted."""
        if any(fd == 1 for fd, _ in self._poller.poll(None if timeout is None else timeout * 1000)):
            self.stopping = True
        self._wakeup.clear()
        if self._crash is not None:
            raise self._crash
        if wanted := self._reload and not self.stopping:
            self._reload = False
        return wanted

    def _take(self, signals: set[signal.Signals]) -> None:
        while signal.sigwait(signals) == signal.SIGHUP:
            self._reload = True
            self._wakeup.set()
        self.stop()
        # Every other thread may be stuck, say on a stderr that nobody reads. The
        # state file is safe against an end at any moment.
        time.sleep(_LONGEST_STOP)
        os._exit(1)
