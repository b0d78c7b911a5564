"""Runs an agent on a thread, and leaves the main one to signals."""

from __future__ import annotations

import select
import signal
import socket
import threading

from scanner.agent import Agent


class Supervisor:
    """Catches signals from its creation on, so that none ends a start half way."""

    def __init__(self, *also: signal.Signals) -> None:
        self.stopping = False
        self._crash: BaseException | None = None
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._poller = select.poll()
        self._poller.register(self._signals, select.POLLIN)
        self._also = also
        # The wake-up descriptor gets each signal's number, whichever thread took it.
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM, *also):
            signal.signal(number, lambda *_: None)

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
        self._wakeup.send(bytes([signal.SIGTERM]))

    def stop_with_stdout(self) -> None:
        """Stop when the reader of stdout leaves, without waiting for a write to fail."""
        self._poller.register(1, 0)

    def wait(self, timeout: float | None = None) -> set[int]:
        """Sleep until a signal or `timeout`, and return those that do not mean stop."""
        numbers: set[int] = set()
        for fd, _ in self._poller.poll(None if timeout is None else timeout * 1000):
            numbers.update(self._signals.recv(256) if fd != 1 else [signal.SIGTERM])
        if self._crash is not None:
            raise self._crash
        self.stopping |= not numbers.issubset(self._also)
        return numbers.intersection(self._also)
