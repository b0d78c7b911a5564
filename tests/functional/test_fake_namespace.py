"""The same random history in the kernel and in a `FakeNamespace` gives the same scans."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from scanner import DeviceScanner
from scanner.testing import FakeNamespace
from tests.functional.host import Host

NAMES = st.sampled_from(["tap0", "tap1", "tap2", "eth0"])
MACS = st.sampled_from(["02:00:00:00:00:01", "02:00:00:00:00:02"])
FIELDS = st.one_of(
    st.fixed_dictionaries({"up": st.booleans()}),
    st.fixed_dictionaries({"mtu": st.sampled_from([1400, 1500])}),
    st.fixed_dictionaries({"master": st.sampled_from(["br0", None])}),
    st.fixed_dictionaries({"mac": MACS}),
    st.fixed_dictionaries({"name": NAMES | st.just("a/b")}),
)
STEPS = st.one_of(
    st.tuples(st.just("add"), NAMES, MACS, st.sampled_from([None, None, 4, 5, 9])),
    st.tuples(st.just("rebuild"), NAMES, MACS, st.booleans()),
    st.tuples(st.just("set"), NAMES, FIELDS),
    st.tuples(st.just("delete"), NAMES | st.just("br0")),
    st.just(("overflow",)),
    st.just(("scan",)),
    st.just(("scan",)),
)


class Kernel:
    """`FakeNamespace`'s calls, on the real thing."""

    def __init__(self, host):
        self.host = host

    def add(self, name, kind="tun", mac=None, ifindex=None):
        if kind == "bridge":
            return self.host.add(name, kind)
        if self.host.writer.find(name):  # opening a tap that exists is no error
            raise FileExistsError
        self.host.add_tap(name, ifindex or 0)
        return self.set(name, mac=mac)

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
    return changes, changes.removed_links, devices.stats.overflows


def test_the_fake_follows_the_kernel(real_taps):
    @settings(max_examples=settings().max_examples // 4)
    @given(st.lists(STEPS, min_size=10, max_size=20))
    def check(steps):
        start = [("add", name, "02:00:00:00:00:01", None) for name in ("tap0", "tap1")]
        with contextlib.closing(Host()) as host:
            stories = []
            for links, netns in [(Kernel(host), None), (fake := FakeNamespace(), fake)]:
                links.add("noise", "bridge"), links.add("br0", "bridge")
                with DeviceScanner(netns=netns, receive_buffer=128 * 1024) as devices:
                    history = [*start, ("scan",), *steps, ("scan",)]
                    stories.append([play(links, devices, step) for step in history])

        assert stories[0] == stories[1]

    check()
