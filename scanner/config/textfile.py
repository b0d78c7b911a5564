"""Reading a text file as people really save it."""

from __future__ import annotations

import codecs
import os
import stat

from scanner.core.errors import ConfigError
from scanner.core.text import describe, printable

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
        raise problem(path, None, describe(error)) from None
    if len(data) > limit:
        raise too_large
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeError:
        raise problem(path, None, f"starts as {encoding.upper()} but is cut or mixed") from None
    # Joined files carry a mark in the middle, and DOS tools end with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if "\0" in text:
        raise problem(path, text.count("\n", 0, text.index("\0")) + 1, "not text: a NUL byte")
    return text
