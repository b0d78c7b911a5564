import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

from scanner import ScannerError
from scanner.agent import Port
from scanner.notify import Event

ROOT = Path(__file__).parent.parent
PATIENCE = 20
NETWORK = "9d1f0c55-0000-4000-8000-000000000000"
BRIDGE = "brq9d1f0c55-00"
PROJECT = "0123456789abcdef0123456789abcdef"
SERVER = "5e7f0000-0000-4000-8000-000000000001"

_seq = itertools.count(1)


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


def until(condition, patience=PATIENCE, every=0.005):
    """Return the first true value of `condition`."""
    end = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(every)
    return value


def cannot_run(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def make_port(number, **fields):
    return Port(str(uuid.UUID(int=number << 96)), **{"network_id": NETWORK, **fields})


def vm_port(number, **fields):
    return make_port(number, **{"device_owner": "compute:nova", "device_id": SERVER, **fields})


def make_event(event, device="tap0", port_id=None, server_id=None, reason="added"):
    when = "2026-01-31T09:30:00.123456+00:00"
    return Event(next(_seq), when, event, device, 42, port_id, reason, server_id)


def write_ports(path, ports):
    """Each is a `Port` without a binding, or the fields of one as Neutron gives them."""
    entries = [port if isinstance(port, dict) else vars(port) for port in ports]
    Path(f"{path}.new").write_text(json.dumps({"ports": entries}))
    os.replace(f"{path}.new", path)


@contextlib.contextmanager
def signalled(handler, when):
    """Run `handler` on the main thread, as a signal handler, once `when()` is true."""
    handled, main = threading.Event(), threading.main_thread().ident

    def send():
        until(when)
        # Python misses a signal that lands just before a blocking call, until the next one.
        until(lambda: signal.pthread_kill(main, signal.SIGUSR1) or handled.wait(0.05))

    old = signal.signal(signal.SIGUSR1, lambda *_: (handled.set(), handler()))
    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, old)


class AsleepError(Exception):
    pass


def interrupted(call, line, handler, modules="scanner."):
    """Run `handler` before that line of `call`. Return the result, and whether it got so far."""
    lines = itertools.count()

    def trace(frame, event, _):
        in_scanner = frame.f_globals["__name__"].startswith(modules)
        if in_scanner and event == "line" and next(lines) == line:
            handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        result = call()
    except (AsleepError, ScannerError) as error:
        result = error
    finally:
        sys.settrace(before)
    return result, next(lines) > line
