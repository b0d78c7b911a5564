"""Whether a path still leads to the namespace, file or socket that was opened by it."""

from __future__ import annotations

import os


def is_same_file(path: str | os.PathLike[str], opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), opened)
    except OSError:
        return False
