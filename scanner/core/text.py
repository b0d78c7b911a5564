"""Untrusted text, made fit for a terminal or a log line."""

from __future__ import annotations

from collections.abc import Iterable


def printable(value: object) -> str:
    """Return `value` as one line, with controls and stray bytes escaped."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def listing(values: Iterable[object], most: int = 10) -> str:
    """Return the first few of `values` in order, and how many more there are."""
    names = sorted(map(printable, values))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def describe(error: BaseException) -> str:
    """Return the cause of `error` as one short line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return printable(str(text)[:500])


def and_so(cause: str, consequence: str) -> str:
    """Join the two in one message; `cause` may end in a question."""
    if cause.endswith("?"):
        return f"{cause} {consequence.capitalize()}"
    return f"{cause}; {consequence}"


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte that was not UTF-8
        return f"\\x{ord(char) & 0xFF:02x}"
    return char.encode("unicode_escape").decode()
