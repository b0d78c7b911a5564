"""What `trace` does before it touches the kernel, and with bytes that a guest chooses."""

import random
from types import SimpleNamespace

import pytest

from scanner.cli import neutronstatus
from scanner.cli.trace import advice, command, flows, packets
from scanner.cli.trace.fates import Judge
from scanner.cli.trace.journeys import SETTLE, Journeys
from scanner.cli.trace.port import Port
from scanner.core.errors import ScannerError
from scanner.netlink.traces import Event, Headers, Place

CHAINS = {"ingress": "n-i0123456789", "egress": "n-o0123456789", "mac": "neutronMAC-tap0"}
ADDRESSES = ["10.0.0.1", "2001:db8::/ffff:ffff::", "2001:db8::1"]
PORT = Port("id", "tap0", "net", None, ["g"], [], ["fa:16:3e:00:00:01"], ADDRESSES, CHAINS, "n-")
ARP = Headers(bytes(12) + b"\x08\x06", bytes(28), b"", 0)


def ours(number, chain, headers=None, is_policy=False):
    verdict = "accept" if is_policy else "continue"
    return Event(number, Place("bridge", "ours", chain, None), verdict, is_policy, headers)


def start(journeys, number, headers, way="out"):
    journeys.take(ours(number, f"picked_{way}", headers), 0)
    journeys.take(ours(number, "prerouting", is_policy=True), 0)


@pytest.mark.parametrize(
    ("user", "rows", "cause"),
    [(1000, [], "needs root"), (0, [{"port_id": "id"}], "older than this command")],
)
def test_what_keeps_it_from_starting_is_named(monkeypatch, user, rows, cause):
    monkeypatch.setattr("os.geteuid", lambda: user)
    monkeypatch.setattr(neutronstatus, "find_ports", lambda *_: rows)

    with pytest.raises(ScannerError, match=cause):
        command.trace(None, SimpleNamespace(port="id"))


def test_a_packet_that_someone_else_has_marked_does_not_end_an_earlier_ones_journey():
    journeys = Journeys("ours")
    start(journeys, 7, ARP)
    journeys.take(ours(7, "prerouting", ARP, is_policy=True), 0)
    journeys.take(Event(7, Place("bridge", "filter", "c", 1), "drop", False, ARP), 0)

    assert not journeys.ended(SETTLE / 2)
    (journey,) = journeys.ended(SETTLE)
    assert not journey.legs[0].steps


def test_journeys_that_never_settle_do_not_pile_up():
    journeys = Journeys("ours")
    for number in range(5000):
        start(journeys, number, ARP)

    assert journeys.has_lost_some and len(journeys.ended(SETTLE)) <= 2000


def test_any_headers_give_a_flow_and_a_why():
    chance, found = random.Random(1), flows.Flows()
    choose = chance.choice
    for number in range(3000):
        kind, first = choose([("0800", 0x45), ("86dd", 0x60), ("0806", 0), ("8100", 0x45)])
        network = bytearray([first]) + chance.randbytes(39)
        network[6] = network[9] = choose([0, 1, 6, 17, 44, 58, 200])
        transport = bytes([choose([0, 8, 135, 136])]) + chance.randbytes(19)
        ethernet = chance.randbytes(12) + bytes.fromhex(kind)
        cut = bytes(network[: choose([0, 5, 20, 28, 40, 40])]), transport[: choose([0, 3, 8, 20])]
        journeys = Journeys("ours")
        start(journeys, number, headers := Headers(ethernet, *cut, 0), choose(["in", "out"]))
        place = Place("ip", "filter", choose([*CHAINS.values(), "n-s0123456789"]), 1)
        journeys.take(Event(number, place, choose(["drop", "return", "queue"]), False, None), 0)
        (journey,) = journeys.ended(SETTLE)
        port = PORT._replace(chains={**CHAINS, "address": "n-s0123456789"})
        fate = Judge(port, lambda _: choose(["-j DROP", "-j n-sg-fallback", None]), {}).fate(
            journey
        )

        assert fate.why and packets.in_words(packets.read(headers)).isprintable()
        if not flows.is_for_others(journey, port):
            found.add(journey, fate)
    assert advice.after_trace(found.rows(9, False), PORT, True)
