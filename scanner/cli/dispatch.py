"""From arguments to a running command: signals, config and logging."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from scanner.cli import neutronstatus, quick
from scanner.cli.terminal import set_up_logging
from scanner.config import files
from scanner.config.statepath import state_path
from scanner.core.errors import ConfigError, ScannerError
from scanner.netlink.namespace import require_linux


def _own_signals(command: str) -> set[signal.Signals]:
    """Return the signals that `command` takes itself. The others have their usual effect."""
    stop = {signal.SIGINT, signal.SIGTERM}
    return {"agent": {*stop, signal.SIGHUP}, "watch": stop}.get(command, set())


def run(argv: Sequence[str]) -> int:
    if sys.platform == "linux" and sys.stdout and (plain := quick.parse(argv)):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return neutronstatus.status(state_path(plain[0].defaults), plain[1])
    return _run_any(argv)


def _run_any(argv: Sequence[str]) -> int:
    from scanner.cli import arguments, neutroncheck
    from scanner.cli.supervisor import Supervisor
    from scanner.config import loading, options

    args = arguments.parse(argv)
    require_linux()
    if sys.stdout is None:  # descriptor 1 would be whatever we open next
        raise ScannerError("stdout is closed")
    if own_signals := _own_signals(args.name):
        args.supervisor = Supervisor(own_signals)
    signal.pthread_sigmask(signal.SIG_SETMASK, own_signals)
    read = files.read(args.sources)
    if read.are_neutrons and args.name == "status":
        return neutronstatus.status(state_path(read.defaults), args)
    if read.are_neutrons and args.name == "check-config":
        return neutroncheck.check_config(read)
    try:
        # What else Neutron's files hold is for `check-config` to judge.
        only = "state_file" if read.are_neutrons and args.name == "trace" else None
        config = loading.from_files(read, args.log_flags, only)
    except ConfigError as error:
        if args.name not in ("status", "trace", "wait"):
            raise
        # The agent runs on with its old settings, so a typo must not cut these off from it.
        config = loading.from_files(read, args.log_flags, only="state_file")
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
