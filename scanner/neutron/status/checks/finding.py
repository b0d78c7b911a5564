"""What a check has found, and whose verdict that changes."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple


class Fails(enum.Enum):
    HOST = "the host"  # and its ports
    PORT = "the port"  # the cause is its guest, or the server
    NOTHING = "nothing"  # a notice: it is only shown


class Finding(NamedTuple):
    subject: str  # its name in the heartbeat
    what: str  # with the advice
    taps: Collection[str]  # that it affects
    fails: Fails | None = None  # `table` fills in these two, unless a check has
    check: str = ""
