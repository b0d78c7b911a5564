"""What is not real in the cloud: Keystone, Glance, udev, and the guest's operating system."""

import json
import os
import stat
import struct
import sys
from pathlib import Path
from wsgiref.simple_server import make_server

from scanner import DeviceScanner
from tests.helpers import PROJECT

IMAGE = "1a000000-0000-4000-8000-000000000001"
GLANCE_PORT, PLACEMENT_PORT = 9292, 8778

# The guest only gives up each PCI device that QEMU asks for, or a detach would never end.
_BOOT_CODE = [
    "fb",  # sti
    "f4",  # again: hlt, until the next tick of the timer
    "6631c0 ba10ae 66ef",  # write 0 to port 0xae10: select the first bus
    "ba04ae 66ed",  # read port 0xae04: the slots to be emptied
    "ba08ae 66ef",  # write them to port 0xae08: eject
    "ebeb",  # jmp again
]


def disk():
    """Return a raw image. Nova refuses a boot sector that lists no partition."""
    image = bytearray(1 << 20)
    code = bytes.fromhex("".join(_BOOT_CODE))
    image[: len(code)] = code
    struct.pack_into("<B3xB3xII", image, 446, 0x80, 0x83, 1, len(image) // 512 - 1)
    image[510:512] = b"\x55\xaa"
    return bytes(image)


def admin_filter(_):
    """Takes the place of keystonemiddleware in Nova's API, and makes every caller an admin."""

    def wrap(application):
        def as_admin(environ, respond):
            environ.update(HTTP_X_USER_ID="admin", HTTP_X_PROJECT_ID=PROJECT)
            environ.update(HTTP_X_ROLES="admin,member,reader,service", HTTP_X_AUTH_TOKEN="token")
            return application(environ, respond)

        return as_admin

    return wrap


def serve_glance():
    when = "2024-10-01T00:00:00Z"
    image = {"id": IMAGE, "name": "guest", "owner": PROJECT, "size": len(disk()), "tags": []}
    image.update(status="active", visibility="public", created_at=when, updated_at=when)
    image.update(disk_format="raw", container_format="bare", min_disk=0, min_ram=0)
    schema = {"name": "image", "properties": {field: {} for field in image}}
    pages = {
        "/v2/schemas/image": ("application/json", json.dumps(schema).encode()),
        f"/v2/images/{IMAGE}": ("application/json", json.dumps(image).encode()),
        f"/v2/images/{IMAGE}/file": ("application/octet-stream", disk()),
    }

    def application(environ, respond):
        kind, body = pages.get(environ["PATH_INFO"], ("text/plain", b""))
        respond("200 OK" if body else "404 Not Found", [("Content-Type", kind)])
        return [body]

    make_server("127.0.0.1", GLANCE_PORT, application).serve_forever()


def serve_placement():
    """This one is real, and only lacks a web server."""
    from placement.wsgi import init_application

    make_server("127.0.0.1", PLACEMENT_PORT, init_application()).serve_forever()


def make_macvtap_nodes():
    """Give each macvtap its /dev/tapN, which libvirt opens."""
    with DeviceScanner("macvtap") as devices:
        while devices.wait():
            for link in devices.scan_changes().links.values():
                for number in Path("/sys/class/net", link.name).glob("macvtap/tap*/dev"):
                    node = Path("/dev", number.parent.name)
                    if not node.exists():
                        major, minor = map(int, number.read_text().split(":"))
                        os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(major, minor))


if __name__ == "__main__":
    globals()[sys.argv.pop()]()
