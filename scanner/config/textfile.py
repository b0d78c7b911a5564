"""Reading a text file as people really save it."""

from __future__ import annotations

import io
import json
import os
import stat

from scanner.core.errors import ConfigError
from scanner.core.text import describe, printable


class UnreadableError(ConfigError):
    """The system would not give us the file. It may next time, though the file is the same."""


def problem(path: object, line: int | None, cause: str) -> ConfigError:
    return ConfigError(printable(f"{path}:{line}: {cause}" if line else f"{path}: {cause}"))


def read_text(path: str | os.PathLike[str], limit: int, pipes: bool = False) -> str:
    """Return the text with "\\n" line ends. Bytes that are not UTF-8 stay as surrogates."""
    too_large = problem(path, None, f"larger than the limit of {limit >> 20} MiB")
    try:
        flags = 0 if pipes else os.O_NONBLOCK  # opening a FIFO would wait for a writer
        with open(path, "rb", opener=lambda name, how: os.open(name, how | flags)) as file:
            status = os.fstat(file.fileno())
            if not pipes and not stat.S_ISREG(status.st_mode):
                raise problem(path, None, "not a regular file")
            if status.st_size > limit:
                raise too_large
            data = file.read(limit + 1 if pipes else -1)
    except OSError as error:
        raise UnreadableError(printable(f"{path}: {describe(error)}")) from None
    if len(data) > limit:
        raise too_large
    encoding = json.detect_encoding(data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape").read()
    except UnicodeError:
        raise problem(path, None, f"starts as {encoding.upper()} but is cut or mixed") from None
    # Joined files carry a mark in the middle, and DOS tools end with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        raise problem(path, text.count("\n", 0, text.index("\0")) + 1, "not text: a NUL byte")
    return text
