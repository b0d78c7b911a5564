"""`Agent`: the loop and its parts behind one object."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from scanner.agent.bindings import Bindings
from scanner.agent.bridges import BridgeWiring, Patrol
from scanner.agent.control import socket_of
from scanner.agent.journal.delivery import Delivery, Subscriber
from scanner.agent.journal.publisher import Publisher
from scanner.agent.journal.store import Store
from scanner.agent.loop import Loop
from scanner.agent.port import Port
from scanner.agent.portsfile import PortsFile, PortsFileWatcher
from scanner.agent.reconciler import Reconciler
from scanner.agent.status import port_rows
from scanner.agent.wiring import Wiring
from scanner.control import ControlServer, Message
from scanner.core.diff import DeviceInfo
from scanner.core.errors import ConfigError, ScannerError
from scanner.core.ports import BRIDGE_PREFIX
from scanner.core.retry import RetryPolicy, check_seconds
from scanner.core.scope import DEFAULT_PREFIXES, check_covers_ports, choose_prefixes
from scanner.core.text import printable
from scanner.core.timings import ATTACH_GRACE
from scanner.devices import LoopScanner
from scanner.netlink.channel import ifindex_space
from scanner.netlink.monitor import InMemory
from scanner.netlink.namespace import Netns
from scanner.notify.event import Event, Sink
from scanner.wakeup import Deadline

LEAST_PATIENCE = 5.0  # for the loop to catch up, however short a waiter's timeout
_LAST_DELIVERY = 1.0  # how long a stop waits for sinks


class Agent:
    """Turns scans into plugged, unplugged and failed events, and wires ports.

    :param ports: None only observes: a device is plugged while it exists.
        Otherwise a `PortsFile`, or the ports that are bound to begin with.
    :param wiring: what to do to links; the default is `BridgeWiring`.
    :param state_file: the SQLite file that carries the agent across restarts.
    :param on_scan: called on the loop's thread with each scan that has changes.

    The other arguments are those of `DeviceScanner` and of `tune`. Any thread
    may call any method. An agent runs once.
    """

    def __init__(
        self,
        *,
        prefixes: Iterable[str] | None = DEFAULT_PREFIXES,
        netns: Netns | InMemory = None,
        receive_buffer: int | None = None,
        ports: PortsFile | Iterable[Port] | None = None,
        wiring: Wiring | None = None,
        state_file: str | os.PathLike[str] | None = None,
        attach_grace: float = ATTACH_GRACE,
        max_attempts: int = RetryPolicy.max_attempts,
        retry_delay: float = RetryPolicy.retry_delay,
        cooldown: float = RetryPolicy.cooldown,
        on_scan: Callable[[DeviceInfo], object] | None = None,
        kinds: Iterable[str] | None = None,
    ) -> None:
        names, managed = choose_prefixes(prefixes, kinds), ports is not None
        if wiring is not None and not managed:
            raise ConfigError("wiring needs ports; pass ports=[] to bind them later")
        if managed and kinds is not None:
            raise ConfigError("kinds is for an agent that only observes; a port names its device")
        if managed:
            check_covers_ports(names)
            names = names and (*names, BRIDGE_PREFIX)
        path = None if state_file is None else Path(state_file).resolve()
        self.notices: dict[str, str] = {}  # its owner's own errors, for `status`
        self._thread: threading.Thread | None = None
        self._finished = threading.Event()
        self._once = threading.Lock()
        self._closed = False
        self._closing_on: set[int] = set()  # threads
        self._freeing = threading.RLock()
        with contextlib.ExitStack() as parts:

            def own(part: Any) -> Any:
                parts.callback(part.close)
                return part

            self._devices: LoopScanner = own(
                LoopScanner(names, "name", netns, receive_buffer, kinds=kinds)
            )
            self._netns = netns
            space = (
                f"in memory {id(netns)}" if isinstance(netns, InMemory) else ifindex_space(netns)
            )
            store: Store = own(Store(path, space))
            self._store = store
            self._delivery: Delivery = own(Delivery(store))
            self._publisher = Publisher(store, self._delivery, self._catch_up)
            self.waiter = self._publisher.waiter
            self._bindings = Bindings(managed, store.states)
            if not managed:
                wiring = Wiring()
            elif wiring is None:
                if isinstance(netns, InMemory):
                    raise ConfigError("links in memory cannot be bridged; pass your own wiring")
                wiring = own(BridgeWiring(netns))
            self._reconciler = Reconciler(self._devices, self._bindings, wiring, store)
            patrol = None
            if isinstance(wiring, BridgeWiring):
                patrol = Patrol(wiring, self._devices, store.states, lambda: self._reconciler.steps)
            commit = self._publisher.commit
            self._loop: Loop = own(
                Loop(self._devices, self._bindings, self._reconciler, commit, on_scan, patrol)
            )
            self._file: PortsFileWatcher = own(
                PortsFileWatcher(self._replace_ports, lambda: len(self._bindings.ports()))
            )
            self.tune(
                attach_grace=attach_grace,
                max_attempts=max_attempts,
                retry_delay=retry_delay,
                cooldown=cooldown,
            )
            if ports is not None:
                self.set_ports(ports)
            if path is not None:
                own(ControlServer(socket_of(path), self._answer, store.renew_lock))
            self._parts = parts.pop_all()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self) -> None:
        """Run the loop on this thread until `stop`."""
        self._claim(threading.current_thread())
        self._run()

    def start(self) -> None:
        """Run the loop on a new thread, and return once it has seen to what exists."""
        thread = threading.Thread(target=self._run, name="l2-scanner-loop", daemon=True)
        self._claim(thread)
        thread.start()
        self._loop.flush(None)

    def stop(self) -> None:
        """Ask the loop to end, leaving every link as it is. Safe in a signal handler."""
        self._loop.stop()

    def close(self) -> None:
        """Stop, give sinks a moment to catch up, and free everything."""
        thread = threading.get_ident()
        if thread in self._closing_on:  # a signal handler has interrupted this very call
            return
        try:
            self._closing_on.add(thread)
            self._close()
        finally:
            self._closing_on.discard(thread)

    def subscribe(
        self, callback: Callable[[Event], object], name: str | None = None
    ) -> Callable[[], None]:
        """Call `callback` with each event from now on; return the call that ends this.

        It runs on a thread of its own. With a `name` it goes on after a
        restart where it left off.
        """
        subscriber = Subscriber(callback)
        remove = self.add_sink(subscriber, name)

        def unsubscribe() -> None:
            remove()
            subscriber.cancelled = True

        return unsubscribe

    def add_sink(self, sink: Sink, name: str | None = None) -> Callable[[], None]:
        """Like `subscribe`, for a `Sink`. The agent closes it in the end."""
        self._require_open()
        return self._delivery.add(sink, name)

    def forget_sink(self, name: str) -> None:
        """Drop the place of a sink that is gone, so that it gets no old events if it returns."""
        if name in self._store.cursors:
            self._store.save_cursor(name, None)

    def bind(self, port: Port) -> None:
        """Bind `port` to this host, or give a bound one new settings."""
        self._require_own_ports()
        self._bindings.bind(port)
        self._loop.wake()

    def unbind(self, port_id: str) -> None:
        """Report the port unplugged, and leave its link as it is."""
        self._require_own_ports()
        self._bindings.unbind(port_id)
        self._loop.wake()

    def set_ports(self, ports: PortsFile | Iterable[Port]) -> None:
        """Make `ports` the only bound ones, or follow a file from now on."""
        self._require_managed()
        if isinstance(ports, (str, os.PathLike)):
            raise TypeError("a path is not a list of ports; pass PortsFile(path)")
        if isinstance(ports, PortsFile):
            self._file.follow(ports)
        else:
            self._file.follow(None)
            self._replace_ports(ports)

    def tune(self, *, attach_grace: float | None = None, **retries: Any) -> None:
        """Change `attach_grace`, `max_attempts`, `retry_delay` or `cooldown`."""
        policy = dataclasses.replace(self._reconciler.ledger.policy, **retries)
        if attach_grace is not None:
            self._reconciler.attach_grace = check_seconds("attach_grace", attach_grace)
        self._reconciler.ledger.policy = policy

    def retry_now(self) -> None:
        """Try every failing port once, without waiting for its turn."""
        self._loop.retry_requested = True
        self._loop.wake()

    def flush(self, timeout: float | None = None, sinks: bool = True) -> bool:
        """Wait until all that happened so far has been acted on, and the sinks have it.

        Holds and retries that are not yet due are not waited for.
        """
        deadline = Deadline(timeout)
        if self._thread is not threading.current_thread():
            self._file.poll()
            if not self._loop.flush(deadline.left()):
                return False
        return not sinks or (self._delivery.drain(deadline.left()) and not self._store.unsaved)

    def status(self) -> dict[str, Any]:
        """Return what `l2-scanner status --json` prints."""
        store, failures = self._store, self._reconciler.ledger.failures.copy()
        errors = [self._file.error, store.error, store.gone, store.damage, self._netns_error()]
        errors.append(self._loop.stuck())
        errors += self.notices.copy().values()
        rows = port_rows(store.states.copy(), self._bindings.ports(), failures, time.monotonic())
        return {
            "running": not self._finished.is_set(),
            "pid": os.getpid(),
            "seq": store.head,
            "unsaved_events": store.unsaved,
            "errors": [error for error in errors if error],
            "scanner": vars(self._devices.stats).copy(),
            "counters": self._reconciler.counters.report(),
            "sinks": self._delivery.status(),
            "ports": rows,
        }

    def _netns_error(self) -> str | None:
        if not self._devices.is_stale():
            return None
        return f'network namespace "{printable(self._netns)}" is gone or new; restart the agent'

    def _claim(self, thread: threading.Thread) -> None:
        self._require_open()
        if not self._once.acquire(blocking=False):
            raise ScannerError("an agent runs only once")
        self._thread = thread

    def _run(self) -> None:
        try:
            self._loop.run()
        finally:
            self._publisher.commit(last=True)
            self._delivery.drain(_LAST_DELIVERY)
            self._finish()
            if self._closed:
                self._free()

    def _close(self) -> None:
        self.stop()
        if self._once.acquire(blocking=False):  # it never ran
            self._finish()
        self._closed = True
        if self._thread is not threading.current_thread():
            self._finished.wait(_LAST_DELIVERY + 2)
        if self._finished.is_set():  # otherwise the loop frees, when it gets out of its call
            self._free()

    def _finish(self) -> None:
        self.waiter.close("the agent has stopped")
        self._finished.set()

    def _catch_up(self, timeout: float | None) -> None:
        """Make sure that a waiter who registers next cannot take an old event for a new one."""
        patience = None if timeout is None else max(timeout, LEAST_PATIENCE)
        if self._thread is not None and not self.flush(patience, sinks=False):
            raise ScannerError("the agent has stopped, or is too busy to take a waiter")
        if error := self._store.error:
            raise ScannerError(f"the agent is holding back its events: {error}")

    def _answer(self, question: Message) -> Message:
        if question["ask"] == "status":
            return self.status()
        if question["ask"] == "position":
            self._loop.flush(question["timeout"])  # it may not be running yet
            self._catch_up(question["timeout"])
            names = [name for d, port in self._bindings.ports().items() for name in (d, port.id)]
            seq, plugged = self._publisher.position()
            bound = names if self._bindings.managed else None
            return {"seq": seq, "plugged": plugged, "bound": bound}
        events = self._publisher.events_after(question["after"], question["timeout"])
        return {"events": [vars(event) for event in events]}

    def _free(self) -> None:
        with self._freeing:
            self._parts.pop_all().close()  # a signal handler that gets here finds nothing left

    def _replace_ports(self, ports: Iterable[Port]) -> None:
        self._bindings.replace(ports)
        self._loop.wake()

    def _require_open(self) -> None:
        if self._closed:
            raise ScannerError("the agent is closed")

    def _require_managed(self) -> None:
        self._require_open()
        if not self._bindings.managed:
            raise ScannerError("this agent only observes; make it with ports=[] to bind ports")

    def _require_own_ports(self) -> None:
        self._require_managed()
        if self._file.file is not None:
            raise ScannerError("this agent's ports come from its ports file")
