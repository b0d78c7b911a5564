"""Output for people, and logs that stay off stdout."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from scanner.config.files import PROJECT
from scanner.core.errors import ConfigError
from scanner.core.text import describe, printable

if TYPE_CHECKING:
    from scanner.config.loading import Config

_COLOURS = {"plugged": 32, "unplugged": 33, "failed": 31, "scan": 2}


def set_up_logging(config: Config, quiet: bool) -> None:
    """Start oslo.log. With `quiet`, only warnings show unless debug is on."""
    # Not before, since `status` under Neutron needs none of these, and they are slow to load.
    from oslo_log import log
    from oslo_log.handlers import ColorHandler

    from scanner.agent.journal import publisher

    conf = config.conf
    if quiet:  # a one-off command keeps out of the agent's log
        for name in ("log_file", "log_dir", "use_syslog", "use_journal", "log_config_append"):
            if ("DEFAULT", name) in config.entries:
                conf.set_override(name, False if name.startswith("use_") else None)
    if not (conf.log_file or conf.log_dir or conf.use_journal):
        conf.set_override("use_stderr", True)  # or oslo.log falls back on stdout
    handlers = list(logging.getLogger().handlers)
    try:
        log.setup(conf, PROJECT)
    except Exception as error:
        logging.getLogger().handlers = handlers  # oslo.log takes them off first
        where = f" ({printable(error.filename)})" if isinstance(error, OSError) else ""
        raise ConfigError(f"cannot set up logging{where}: {describe(error)}") from None
    if quiet and not conf.debug:
        logging.getLogger().setLevel(logging.WARNING)
    for handler in logging.getLogger().handlers:
        if type(handler) is ColorHandler and not os.isatty(2):
            # Older oslo.log has no option that turns its colours off.
            cast(Any, handler).__class__ = logging.StreamHandler
    # With the events on stdout, the journal would get each as JSON and again as a log line.
    twice = _is_the_journal(1) and not (config.scanner.events_file or conf.log_file or conf.log_dir)
    publisher.LOG.setLevel(logging.WARNING if twice else logging.NOTSET)


def _is_the_journal(fd: int) -> bool:
    stream = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def painted(word: str, width: int = 0) -> str:
    """Return `word`, padded, in its colour if stdout is a terminal that wants one."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if word not in _COLOURS or plain or not sys.stdout.isatty():
        return word.ljust(width)
    return f"\x1b[{_COLOURS[word]}m{word.ljust(width)}\x1b[0m"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *(["-" if c is None else printable(c) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
