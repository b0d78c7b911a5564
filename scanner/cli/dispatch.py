"""From arguments to a running command: signals, config and logging."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from scanner.cli import arguments
from scanner.cli.supervisor import Supervisor
from scanner.cli.terminal import set_up_logging
from scanner.config import loading, options
from scanner.core.errors import ConfigError, ScannerError
from scanner.netlink.namespace import require_linux


def _own_signals(command: str) -> set[signal.Signals]:
    """Return the signals that `command` takes itself. The others have their usual effect."""
    stop = {signal.SIGINT, signal.SIGTERM}
    return {"agent": {*stop, signal.SIGHUP}, "watch": stop}.get(command, set())


def run(argv: Sequence[str]) -> int:
    args = arguments.parse(argv)
    require_linux()
    if sys.stdout is None:  # descriptor 1 would be whatever we open next
        raise ScannerError("stdout is closed")
    if own_signals := _own_signals(args.name):
        args.supervisor = Supervisor(own_signals)
    signal.pthread_sigmask(signal.SIG_SETMASK, own_signals)
    try:
        config = loading.load(args.sources, args.log_flags)
    except ConfigError as error:
        if args.name not in ("status", "trace", "wait"):
            raise
        # The agent runs on with its old settings, so a typo must not cut these off from it.
        config = loading.load(args.sources, args.log_flags, only="state_file")
        print(f"l2-scanner: warning: {error}", file=sys.stderr)
    if getattr(args, "prefix", None):
        words = [word for prefix in args.prefix for word in prefix.split(",")]
        prefixes = [prefix.replace("$", "$$") for prefix in options.Prefixes()(words)]
        config.conf.set_override("prefixes", prefixes, options.GROUP)
    if getattr(args, "netns", None) is not None:
        config.conf.set_override("netns", args.netns.replace("$", "$$"), options.GROUP)
    if args.name != "check-config":  # which tries the agent's log settings itself
        set_up_logging(config, quiet=args.name != "agent")
    return int(args.run(config, args))
