"""Which links the host uses, beside a routing daemon."""

import contextlib
import select
import socket
import subprocess

import pytest
from pyroute2 import IPRoute

from scanner.netlink import routefilter, routing
from scanner.netlink.routing import Routing, Use


def ip(words):
    """For deletions, as the kernel refuses those of the oldest pyroute2."""
    subprocess.run(["ip", *words.split()], check=True)


class Router:
    def __init__(self, host, ipr):
        self.host, self.ipr, self.count = host, ipr, 0

    def link(self, name, ifindex=0):
        self.host.add(name, "bridge", ifindex)
        self.host.set(name, up=True)
        return self.host.link(name).ifindex

    def route(self, *links, version=4, count=1):
        """Add routes with a next hop on each of `links`, and return the last one's destination."""
        via = {"gateway": "fe80::1"} if version == 6 else {}
        hops = [{"oif": link, **via} for link in links]
        for _ in range(count):
            self.count += 1
            high, low = divmod(self.count, 256)
            to = f"10.{high}.{low}.0/24" if version == 4 else f"2001:db8:{self.count}::/64"
            self.ipr.route("add", dst=to, **(hops[0] if len(hops) == 1 else {"multipath": hops}))
        return to


@pytest.fixture
def router(host):
    with IPRoute() as ipr:
        yield Router(host, ipr)


@pytest.fixture
def uses(router, monkeypatch):
    monkeypatch.setattr(routing, "_BUSY", 4)
    with contextlib.closing(Routing()) as uses:
        uses.read()
        yield uses


def is_woken(uses):
    return bool(select.select([uses.fileno()], [], [], 0)[0])


def links(found):
    return {use.ifindex for use in found}


@pytest.mark.parametrize("version", [4, 6])
def test_a_busy_links_routes_wake_nobody_and_hide_no_other_link(router, uses, version):
    busy = [router.link(f"up{number}", 0x1020 + number) for number in range(12)]
    quiet = router.link("quiet")
    router.route(*busy, count=4)
    assert links(uses.read()) == set(busy)

    for hops in (1, 2, 8):
        ip(f"route del {router.route(*busy[:hops], version=version)}")
    router.ipr.route("add", dst="192.0.2.0/24", type="blackhole")
    assert not is_woken(uses)

    for before, after in [(0, 0), (0, 1), (1, 0), (3, 3), (7, 0), (8, 0), (11, 1)]:
        router.route(*busy[:before], quiet, *busy[12 - after :], version=version)
        assert quiet in links(uses.read()), (before, after)


def test_a_route_that_came_and_went_is_seen(router, uses):
    link = router.link("quiet")
    ip(f"route del {router.route(link)}")

    assert uses.read() == [Use(link, None, False)] and uses.read() == []


def test_a_busy_link_is_named_in_every_read_since_it_may_have_a_new_name(router, uses):
    link = router.link("up0")
    router.route(link, count=4)
    uses.read()

    assert uses.read() == [Use(link, None, False)]


def test_routes_from_advertisements_never_mute_a_link(router, uses):
    link = router.link("brq0")
    for number in range(8):
        router.ipr.route("add", dst=f"2001:db8:{number}::/64", oif=link, proto=9)

    assert uses.read() == [Use(link, None, True)] and uses.read() == []


def test_addresses_are_heard_on_a_busy_link_but_for_link_local_ones(router, uses):
    link = router.link("up0")
    router.route(link, count=4)
    uses.read()
    router.ipr.addr("add", index=link, address="fe80::7", prefixlen=64)
    assert not is_woken(uses)

    router.ipr.addr("add", index=link, address="169.254.0.1", prefixlen=16, scope=253)
    router.ipr.addr("add", index=link, address="2001:db8::1", prefixlen=64)
    ip(f"address del 2001:db8::1/64 dev {socket.if_indextoname(link)}")
    assert {use.address for use in uses.read()} == {None, "169.254.0.1", "2001:db8::1"}


def test_with_more_busy_links_than_a_filter_holds_none_is_lost(router, uses):
    busy = [router.link(f"up{number}") for number in range(routefilter.MOST_LINKS + 2)]
    for link in busy:
        router.route(link, count=4)
    assert links(uses.read()) == set(busy)
    router.route(*busy[-8:])
    assert not is_woken(uses)

    router.route(*busy[:2])
    assert links(uses.read()) == set(busy)


def test_an_overflow_loses_no_link(router, uses):
    uses._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    first, last = router.link("first"), router.link("last")
    router.route(first, count=20)
    router.route(last)

    assert links(uses.read()) >= {first, last}


def test_it_hears_all_where_the_kernel_takes_no_filter(router, uses, monkeypatch):
    monkeypatch.setattr(routefilter, "_ATTACH_FILTER", 9999)
    link = router.link("up0")
    router.route(link, count=4)
    assert links(uses.read()) == {link} and uses.read() == []

    router.route(link)
    assert links(uses.read()) == {link}


@pytest.mark.parametrize(
    ("words", "is_used"), [("", True), ("proto 11 via fe80::1", True), ("proto 11", False)]
)
def test_a_nexthop_object_counts_unless_it_only_stands_for_an_address(router, uses, words, is_used):
    link = router.link("up0")
    ip(f"-6 nexthop add id 30 dev up0 {words}")

    with contextlib.closing(Routing()) as later:
        for found in (uses.read(), later.read()):
            assert (Use(link, None, False) in found) is is_used
