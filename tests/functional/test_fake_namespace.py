"""The same random history in the kernel and in a `FakeNamespace` gives the same scans."""

import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scanner import DeviceScanner, ScannerError
from scanner.testing import FakeNamespace
from tests.functional.host import Host

NAMES = st.sampled_from(["tap0", "tap1", "tap2", "eth0"])
LINKS = NAMES | st.sampled_from(["br0", "br1"])
MACS = st.sampled_from(["02:00:00:00:00:01", "02:00:00:00:00:02"])
FIELDS = st.one_of(
    st.fixed_dictionaries({"up": st.booleans()}),
    st.fixed_dictionaries({"mtu": st.sampled_from([1400, 1500, 9000])}),
    st.fixed_dictionaries({"master": st.sampled_from(["br0", "br0", "br1", None])}),
    st.fixed_dictionaries({"mac": MACS}),
    st.fixed_dictionaries({"name": NAMES | st.just("a/b")}),
)
STEPS = st.one_of(
    st.tuples(st.just("add"), NAMES, MACS, st.sampled_from([None, None, 4, 5, 9])),
    st.tuples(st.just("rebuild"), NAMES, MACS, st.booleans()),
    st.tuples(st.just("set"), LINKS, FIELDS),
    st.tuples(st.just("set"), NAMES, FIELDS),
    st.tuples(st.just("delete"), LINKS),
    st.just(("overflow",)),
    st.just(("scan",)),
    st.just(("scan",)),
)


class Kernel:
    """`FakeNamespace`'s calls, on the real thing."""

    def __init__(self, host):
        self.host = host

    def add(self, name, kind="tun", mac=None, ifindex=None):
        if kind != "tun":
            return self.host.add(name, kind, **({"address": mac} if mac else {}))
        if self.host.writer.find(name):  # opening a tap that exists is no error
            raise FileExistsError
        self.host.add_tap(name, ifindex or 0)
        return self.set(name, mac=mac) if mac else self.host.link(name)

    def set(self, link, /, **fields):
        spelled = {"mac": "address", "name": "ifname"}
        if "master" in fields:
            self.host.attach(link, fields.pop("master"))
        self.host.set(link, **{spelled.get(field, field): fields[field] for field in fields})
        return self.host.link(fields.get("name", link))

    def delete(self, name):
        self.host.delete(name)

    def overflow(self):
        self.host.flood("noise")


def play(links, devices, step):
    """Return what can be seen of one step."""
    what, *args = step
    try:
        if what == "add":
            return links.add(args[0], mac=args[1], ifindex=args[2])
        if what == "rebuild":
            ifindex = links.set(args[0]).ifindex
            links.delete(args[0])
            return links.add(args[0], mac=args[1], ifindex=ifindex if args[2] else None)
        if what == "set":
            if "name" in args[1]:  # older kernels rename only a link that is down
                links.set(args[0], up=False)
            return links.set(args[0], **args[1])
        if what != "scan":
            return getattr(links, what)(*args)
    except OSError:
        return "refused"
    changes = devices.scan_changes()
    # A real tap has a random MAC for a moment, which uses up a stamp in a scan by MAC.
    stamps = {device: stamp for device, stamp in changes.timestamps.items() if ":" not in device}
    return changes._replace(timestamps=stamps), devices.stats.overflows


def start(links):
    """Make two bridges, each of which has taken its MAC from a tap that is up."""
    links.add("noise", "bridge", "02:00:00:00:00:09")
    for number in range(2):
        links.add(f"br{number}", "bridge")
        links.add(f"tap{number}", mac=f"02:00:00:00:00:0{number + 3}")
        links.set(f"tap{number}", master=f"br{number}", up=True)


@pytest.mark.parametrize("key", ["name", "mac"])
def test_the_fake_follows_the_kernel(real_taps, key):
    @settings(max_examples=settings().max_examples // 4)
    @given(st.lists(STEPS, min_size=10, max_size=20))
    def check(steps):
        how = {"prefixes": ["tap", "br"], "key": key, "receive_buffer": 128 * 1024}
        with contextlib.closing(Host()) as host:
            stories = []
            for links, netns in [(Kernel(host), None), (fake := FakeNamespace(), fake)]:
                start(links)
                with DeviceScanner(netns=netns, **how) as devices:
                    history = [("scan",), *steps, ("scan",)]
                    stories.append([play(links, devices, step) for step in history])

        assert stories[0] == stories[1]

    check()


@pytest.mark.parametrize(
    ("method", "name", "arguments"),
    [
        *(("add", name, {"kind": "bridge"}) for name in ("lo", "all", "default", "a%b", "à")),
        ("add", "new", {"kind": "tap"}),
        ("add", "new", {"kind": ""}),
        ("add", "new", {"kind": "bridge", "mac": "01:00:00:00:00:01"}),
        ("add", "new", {"ifindex": -1}),
        ("add", "new", {"ifindex": "9"}),
        *(("set", "tap0", {"mac": mac}) for mac in ("zz", "02:00", "00:00:00:00:00:00")),
        *(("set", "tap0", {"mtu": mtu}) for mtu in ("9", None, True, 67, 65522)),
        ("set", "br0", {"mtu": 65536}),
        *(("set", "tap0", {"master": master}) for master in ("tap0", "tap1", "missing")),
        *(("set", "br0", {"master": master}) for master in ("br0", "br1")),
    ],
    ids=ascii,
)
def test_what_the_kernel_cannot_have_is_refused_and_changes_nothing(
    host, real_taps, method, name, arguments
):
    kernel, fake = Kernel(host), FakeNamespace()
    start(kernel), start(fake)
    with pytest.raises((OSError, ValueError, TypeError, struct.error)):
        getattr(kernel, method)(name, **arguments)

    with DeviceScanner(None, netns=fake, also_report="mac") as devices:
        devices.scan_changes()
        with pytest.raises(ScannerError):
            getattr(fake, method)(name, **arguments)
        assert not devices.wait(0)


@pytest.mark.parametrize("up", [False, True])
def test_a_deleted_link_is_last_seen_down_and_on_its_bridge(host, real_taps, up):
    for links, netns in [(Kernel(host), None), (fake := FakeNamespace(), fake)]:
        start(links)
        tap = links.set("tap0", up=up)
        with DeviceScanner(netns=netns) as devices:
            devices.scan_changes()
            links.delete("tap0")

            assert tap.master and devices.scan_changes().removed_links == {
                "tap0": tap._replace(up=False)
            }


def test_a_tap_that_is_held_open_has_carrier_whenever_it_is_up(host, real_taps):
    fake = FakeNamespace()
    fake.add("tap0")
    fake.set("tap0", carrier=True)
    with open(host.open_tap("tap0")):
        for up in (True, False, True):
            assert Kernel(host).set("tap0", up=up).carrier == fake.set("tap0", up=up).carrier == up
