"""The entry point: errors become one line and an exit code."""

from __future__ import annotations

import gc
import io
import os
import sys
from collections.abc import Sequence

from scanner.cli import arguments
from scanner.cli.terminal import set_up_logging
from scanner.config import loading, options
from scanner.core.errors import ConfigError, ScannerError
from scanner.core.text import describe
from scanner.netlink.namespace import require_linux


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return code
    except ScannerError as error:
        return _fail(str(error), 2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails again
        return 0 if isinstance(error, BrokenPipeError) else _fail(describe(error), 1)
    finally:
        gc.freeze()  # whoever waits for our exit need not wait for a last collection


def _run(argv: Sequence[str]) -> int:
    args = arguments.parse(argv)
    require_linux()
    if sys.stdout is None:  # descriptor 1 would be whatever we open next
        raise ScannerError("stdout is closed")
    try:
        config = loading.load(args.sources, args.log_flags)
    except ConfigError as error:
        if args.name not in ("status", "wait"):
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
    if args.name != "check-config":  # which must see the agent's log settings, and not use them
        set_up_logging(config, quiet=args.name != "agent")
    return int(args.run(config, args))


def _fail(message: str, code: int) -> int:
    print(f"l2-scanner: {message}", file=sys.stderr)
    return code
