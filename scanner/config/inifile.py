"""An INI file as people really save it in, clean entries out. No I/O.

Stock oslo.config refuses some of these forms and misreads others in silence.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from scanner.config.textfile import problem
from scanner.core.errors import ConfigError

DEFAULT = "DEFAULT"
LISTS = {"prefixes", "default_log_levels", "valid_interfaces"}
_SECTION = re.compile(r"\[([^\]]*)\]\s*(?:[#;].*|//.*)?")
_QUOTED = re.compile(r"""(?:"(.*?)"|'(.*?)'|\u201c(.*?)\u201d)(?:\s*[#;].*)?""")
_COMMENT = re.compile(r"(?:^|\s)(?:[#;]|//\s)")
_SECRET = re.compile("passw|passcode|secret|token$")
_MOST_LINE = 8192
MAX_BYTES = 1 << 20
MAX_VALUE = 65536  # over all its lines


class Entry(NamedTuple):
    section: str
    key: str
    value: str
    path: str
    line: int

    @property
    def secret(self) -> bool:
        return bool(_SECRET.search(self.key))

    def problem(self, cause: str) -> ConfigError:
        return problem(self.path, self.line, cause)


def suggestion(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, 1, cutoff)), None)


def parse(text: str, path: str) -> list[Entry]:
    """Return the raw entries of every section; `clean` makes a value ready for use."""
    entries: list[Entry] = []
    section = None
    continues = False
    for number, indented, line in _lines(text, path):
        if section is None and line.lstrip("[ ").startswith("{"):
            raise problem(path, number, "this is JSON; a config file names it as ports_file")
        if line.startswith("[") and not (indented and continues and "=" in line):
            match = _SECTION.fullmatch(line)
            if not match or not match[1].strip():
                raise problem(path, number, "a section header must look like [scanner]")
            section = match[1].strip().lower()
            section, continues = DEFAULT if section == "default" else section, False
            continue
        key, *value = re.split("[=:]", line, maxsplit=1)
        is_entry = value and re.fullmatch(r"[\w.\s-]+", key) and not value[0].startswith("//")
        # After a comma an indented "a=b" is the rest of a list, except among our own keys.
        if (
            indented
            and continues
            and (not is_entry or (entries[-1].value.endswith(",") and section != "scanner"))
        ):
            entries[-1] = entries[-1]._replace(value=f"{entries[-1].value}\n{line}")
            if len(entries[-1].value) > MAX_VALUE:
                raise entries[-1].problem(
                    f"a value longer than the limit of {MAX_VALUE:,} characters"
                )
        elif not value or not key.strip():
            raise problem(path, number, 'expected "key = value", a [section] or a # comment')
        elif section is None:
            raise problem(path, number, "a key before any section; is [scanner] missing?")
        else:
            key = re.sub(r"[\s-]+", "_", key.strip().lower())
            entries.append(Entry(section, key, value[0].strip(), path, number))
            continues = True
    return entries


def clean(entry: Entry, is_list: bool) -> Entry:
    """Take quotes and comments off a value, or refuse it where that would be a guess."""
    lines = [_plain(entry, line) for line in entry.value.split("\n")]
    if len(lines) > 1 and lines[0] and not is_list:
        raise entry.problem(f'{entry.key} goes on in an indented line that has no "="')
    value = ",".join(line.rstrip(",") for line in lines if line) if len(lines) > 1 else lines[0]
    if re.search("[\udc80-\udcff]", value):
        raise entry.problem(f"the value of {entry.key} is not UTF-8; save the file as UTF-8")
    return entry._replace(value=value)


def _plain(entry: Entry, text: str) -> str:
    if (match := _QUOTED.fullmatch(text)) and not re.search("""["']\\s*,""", text):
        return match[match.lastindex or 0]
    comment = _COMMENT.search(text)
    if comment is None or "format" in entry.key or (entry.secret and not comment.start()):
        return text
    if entry.secret:
        raise entry.problem(f'"#" or ";" in {entry.key} may start a comment; quote the value')
    return text[: comment.start()].rstrip()


def _lines(text: str, path: str) -> Iterator[tuple[int, bool, str]]:
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.replace("\u200b", "").strip()
        if line and not line.startswith(("#", ";", "//")):
            if len(line) > _MOST_LINE:
                raise problem(path, number, f"longer than the limit of {_MOST_LINE} characters")
            yield number, raw[0].isspace(), line
