"""The entry point: errors become one line and an exit code."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from scanner.core.errors import ConfigError, ScannerError
from scanner.core.text import describe


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.platform == "linux":
            # Before the slow imports. Process 1 would lose a signal that has no handler yet.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
        from scanner.cli.dispatch import run

        code = run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return code
    except ScannerError as error:
        return _fail(str(error), 2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    except MemoryError:
        return _fail("out of memory", 1)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails again
        return 0 if isinstance(error, BrokenPipeError) else _fail(describe(error), 1)
    finally:
        gc.freeze()  # whoever waits for our exit need not wait for a last collection


def _fail(message: str, code: int) -> int:
    print(f"l2-scanner: {message}", file=sys.stderr)
    return code
