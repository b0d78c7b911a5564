"""One way of following taps, in a process of its own: `python -m benchmarks.peer NAME`.

It prints "ready", then "+" or "-", the name and the time for each tap that comes or goes.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import threading
import time

POLL_SECONDS = 2


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def report(gone, came):
    now = time.monotonic()
    lines = [
        f"{sign} {name} {now}\n" for sign, names in (("-", gone), ("+", came)) for name in names
    ]
    if lines:
        os.write(1, "".join(lines).encode())


def ready(start, scan=None):
    """Tell of the start-up time, and the median cost of asking for the taps again."""
    started, costs = time.perf_counter() - start, []
    while scan and sum(costs) < 1 and len(costs) < 101:
        start = time.perf_counter()
        scan()
        costs.append(time.perf_counter() - start)
    say("ready", started, sorted(costs)[len(costs) // 2] if costs else "nan")


def poll(listing):
    start = time.perf_counter()
    old = listing()
    ready(start, listing)
    while True:
        start, new = time.monotonic(), listing()
        report(dict(old.items() - new.items()), dict(new.items() - old.items()))
        old = new
        time.sleep(max(0, start + POLL_SECONDS - time.monotonic()))


def our_for():
    from scanner import DeviceScanner

    start = time.perf_counter()
    devices = DeviceScanner()
    loop = iter(devices)
    next(loop)
    ready(start, devices.scan_changes)
    for changes in loop:
        report(changes.removed | changes.replugged, changes.added | changes.replugged)


def our_async_for():
    import asyncio

    from scanner import DeviceScanner

    async def follow():
        start = time.perf_counter()
        devices = DeviceScanner()
        loop = devices.__aiter__()
        await loop.__anext__()
        ready(start, devices.scan_changes)
        async for changes in loop:
            report(changes.removed | changes.replugged, changes.added | changes.replugged)

    asyncio.run(follow())


def ours():
    from scanner import DeviceScanner

    start = time.perf_counter()
    devices = DeviceScanner()
    info = devices.scan_devices()
    ready(start, lambda: devices.scan_devices(info))
    while devices.wait():
        info = devices.scan_devices(info)
        report(info["removed"] | info.replugged, info["added"] | info.replugged)


def our_wake():
    """Only the return of `wait`, to set beside the floor."""
    from scanner import DeviceScanner

    devices = DeviceScanner()
    info = devices.scan_devices()
    ready(time.perf_counter())
    while devices.wait():
        now = time.monotonic()
        info = devices.scan_devices(info)
        for name in info["added"]:
            say("+", name, now)


def floor():
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    sock.setsockopt(socket.SOL_SOCKET, 33, 16 << 20)  # SO_RCVBUFFORCE
    sock.bind((0, 1))
    ready(time.perf_counter())
    while True:
        data, now = sock.recv(65536), time.monotonic()
        if struct.unpack_from("H", data, 4)[0] == 16:  # RTM_NEWLINK, whose name comes first
            say("+", data[36:52].partition(b"\0")[0].decode(), now)


def sysfs():
    def ifindex(name):
        try:
            with open(os.path.join("/sys/class/net", name, "ifindex")) as file:
                return int(file.read().strip())
        except OSError:
            return None

    poll(lambda: {n: ifindex(n) for n in os.listdir("/sys/class/net") if n.startswith("tap")})


def iproute():
    from pyroute2 import IPRoute
    from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

    def listing():
        while True:
            with IPRoute() as ipr, contextlib.suppress(NetlinkDumpInterrupted):
                return {link.get_attr("IFLA_IFNAME"): link["index"] for link in ipr.get_links()}

    poll(listing)


def ndb():
    from pyroute2 import NDB
    from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

    async def handler(sources, target, message):
        names, gone = [message.get_attr("IFLA_IFNAME")], message["event"] == "RTM_DELLINK"
        report(names * gone, names * (not gone))

    start = time.perf_counter()
    database = NDB()
    ready(start, lambda: {row.ifname: row.index for row in database.interfaces.summary()})
    database.task_manager.register_handler(ifinfmsg, handler)
    threading.Event().wait()


def udev_monitor():
    import pyudev

    def listing():
        return {d.sys_name: d.properties["IFINDEX"] for d in context.list_devices(subsystem="net")}

    start, context = time.perf_counter(), pyudev.Context()
    monitor = pyudev.Monitor.from_netlink(context, "kernel")
    monitor.filter_by("net")
    monitor.set_receive_buffer_size(16 << 20)
    monitor.start()
    listing()
    ready(start, listing)
    return monitor


def report_udev(device):
    if device is not None:  # None is another subsystem's event
        names = [device.sys_name]
        report(names * (device.action == "remove"), names * (device.action == "add"))


def udev():
    monitor = udev_monitor()
    while True:
        report_udev(monitor.poll())


def udev_async():
    """pyudev for a task, as `async for` is: its descriptor feeds a queue."""
    import asyncio

    async def follow():
        monitor, queue = udev_monitor(), asyncio.Queue()

        def read():
            while (device := monitor.poll(0)) is not None:
                queue.put_nowait(device)

        asyncio.get_running_loop().add_reader(monitor.fileno(), read)
        while True:
            report_udev(await queue.get())

    asyncio.run(follow())


def ip_monitor():
    def listing():
        subprocess.run(["ip", "-o", "link"], stdout=subprocess.DEVNULL, check=True)

    start = time.perf_counter()
    command = ["ip", "-rcvbuf", str(16 << 20), "-o", "monitor", "link"]
    monitor = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    say("pid", monitor.pid)  # its CPU and memory count, not this reader's
    listing()
    ready(start, listing)
    for line in monitor.stdout:
        gone = line.startswith("Deleted")
        names = [line.split(": ")[1]]
        report(names * gone, names * (not gone))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
