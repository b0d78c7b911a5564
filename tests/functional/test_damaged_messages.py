"""Real link messages, cut and mutated. The kernel never sends such, so they are injected."""

import socket

import pytest
from hypothesis import given

from scanner import DeviceScanner
from tests.mutations import MUTATIONS, mutate


class Injecting:
    def __init__(self, real):
        self.real, self.queue = real, []

    def recv(self, size):
        return self.queue.pop() if self.queue else self.real.recv(size)

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.fixture
def message(host):
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as sock:
        sock.bind((0, 1))
        host.add_tap("tap0")
        return next(data for data in iter(lambda: sock.recv(65536), b"") if b"tap0\0" in data)


def injected(devices, datagram):
    devices._feeds.last.source._socket = Injecting(devices._feeds.last.source._socket)
    devices._feeds.last.source._socket.queue.append(datagram)
    return devices.scan_devices()


def test_a_message_cut_anywhere_means_a_resync(host, message):
    for length in range(1, len(message), 7):
        with DeviceScanner() as devices:
            assert injected(devices, message[:length])["current"] == {"tap0"}
            assert devices.stats.resyncs == 1


@pytest.mark.parametrize("key", ["name", "mac"])
def test_no_mutation_crashes_a_scan_and_a_resync_mends_it(host, message, key):
    @given(MUTATIONS)
    def check(mutations):
        with DeviceScanner(key=key) as devices:
            truth = devices.scan_devices().links
            injected(devices, mutate(message, mutations))

            assert injected(devices, b"cut").links == truth

    check()
