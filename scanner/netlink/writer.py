"""The writes that make, wire and delete links."""

from __future__ import annotations

import errno
from typing import Any

from scanner.core.link import Link, name_to_bytes
from scanner.netlink import messages
from scanner.netlink.channel import Channel
from scanner.netlink.messages import (
    IFF_UP,
    NLM_F_ACK,
    NLM_F_CREATE,
    NLM_F_EXCL,
    RTM_DELLINK,
    RTM_GETLINK,
    RTM_NEWLINK,
    RTM_SETLINK,
)
from scanner.netlink.namespace import Netns


class Writer:
    """Changes links in one namespace. Failures are `OSError`s in the kernel's words.

    pyroute2's `IPRoute` is not used, since from 0.9 on it works only on the
    thread that made it, and neither under eventlet nor inside asyncio.
    """

    def __init__(self, netns: Netns = None) -> None:
        # Not at the top: it takes 20 MB, which an agent that only observes never needs.
        from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

        self._new_message = ifinfmsg
        self._channel = Channel(netns)

    def find(self, name: str) -> Link | None:
        """Return the link of that name as it is now."""
        try:
            (kind, _, body), _ = self._ask(RTM_GETLINK, attrs=_attrs(ifname=name))
        except OSError as error:
            if error.errno == errno.ENODEV:
                return None
            raise
        update = messages.read_link(kind, body, None)
        return update[1] if update else None

    def create(self, name: str, kind: str, ifindex: int = 0, **attrs: Any) -> None:
        """Make a link; `attrs` are IFLA names in lower case."""
        info = {"attrs": [("IFLA_INFO_KIND", kind)]}
        attributes = _attrs(ifname=name, linkinfo=info, **attrs)
        self._ask(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, index=ifindex, attrs=attributes)

    def set(self, ifindex: int, up: bool | None = None, **attrs: Any) -> None:
        """Change a link; `attrs` are IFLA names in lower case."""
        flags = {} if up is None else {"flags": IFF_UP if up else 0, "change": IFF_UP}
        self._ask(RTM_SETLINK, index=ifindex, attrs=_attrs(**attrs), **flags)

    def delete(self, ifindex: int = 0, **attrs: Any) -> None:
        self._ask(RTM_DELLINK, index=ifindex, attrs=_attrs(**attrs))

    def close(self) -> None:
        self._channel.close()

    def _ask(self, kind: int, how: int = 0, **fields: Any) -> list[tuple[int, int, bytes]]:
        message = self._new_message()
        for name, value in fields.items():
            message[name] = value
        message.encode()
        body = bytes(message.data[messages.HEADER_BYTES :])
        return list(self._channel.request(kind, how | NLM_F_ACK, body))


def _attrs(**attrs: Any) -> list[tuple[str, Any]]:
    if "ifname" in attrs:
        attrs["ifname"] = name_to_bytes(attrs["ifname"])
    return [(f"IFLA_{name.upper()}", value) for name, value in attrs.items()]
