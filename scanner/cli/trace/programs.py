"""Runs iptables and ebtables, and calls nft's library."""

from __future__ import annotations

import ctypes
import os
import subprocess

from scanner.core.text import printable

_LIBRARY = "libnftables.so.1"
_PATIENCE = 10.0  # seconds
_SHOW_HANDLES, _NO_COUNTERS = 1 << 3, 1 << 2  # from <nftables/libnftables.h>


def run(command: list[str]) -> str:
    """Return a program's output, or raise a `RuntimeError`, or an `OSError` if it is missing."""
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, "PATH": path},
            timeout=_PATIENCE,
            start_new_session=True,  # Ctrl-C ends the trace, and not what its summary needs
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"{command[0]} gave no answer") from None
    if done.returncode:
        raise RuntimeError(os.fsdecode(done.stderr).strip() or f"{command[0]} has failed")
    return os.fsdecode(done.stdout)


class Nft:
    """The `nft` program as a library, so that its socket is ours.

    The kernel deletes an owned table when its socket is closed, however the process has ended.
    """

    def __init__(self) -> None:
        self._library = library = ctypes.CDLL(_LIBRARY)
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_output(self._context)
        library.nft_ctx_buffer_error(self._context)

    def run(self, script: str, for_people: bool = False) -> str:
        """Run `script` as one transaction. A failure is a `RuntimeError`."""
        library, context = self._library, self._context
        library.nft_ctx_output_set_flags(context, _SHOW_HANDLES | _NO_COUNTERS if for_people else 0)
        has_failed = library.nft_run_cmd_from_buffer(context, script.encode())
        output = os.fsdecode(library.nft_ctx_get_output_buffer(context) or b"")
        errors = os.fsdecode(library.nft_ctx_get_error_buffer(context) or b"")
        if has_failed:
            raise RuntimeError(printable(errors.partition("\n")[0].rpartition("Error: ")[2]))
        return output

    def close(self) -> None:
        self._library.nft_ctx_free(self._context)
