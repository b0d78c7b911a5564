"""Runs a program as root, through the privsep call that Neutron uses for its own."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CALL = """
import importlib, json, sys
folder, module, function = sys.argv[1:]
sys.path.insert(0, folder)
json.dump(getattr(importlib.import_module(module), function)(*json.load(sys.stdin)), sys.stdout)
"""


def execute(command: list[str], text: str | None = None, seconds: int | None = None) -> str:
    """A failure is a `RuntimeError` with only the program's own words.

    So is its end after `seconds`: a listing of nft tables starts again at each write to any, and so
    beside a busy writer it may never end.
    """
    from neutron.agent.linux import utils

    if seconds:
        command = ["timeout", "--verbose", str(seconds), *command]
    how = {"run_as_root": True, "privsep_exec": True, "log_fail_as_error": False}
    try:
        return str(utils.execute(command, process_input=text, **how))
    except RuntimeError as error:  # Neutron puts all input and output in it
        words = " ".join(str(error).rpartition("Stderr: ")[2].split())[-400:]
        raise RuntimeError(words or f"{command[0]} has failed") from None


def call(function: Callable[..., object], *arguments: object) -> Any:
    """Run one of our functions in a root process. Its arguments and its result are JSON."""
    folder = str(Path(__file__).parents[3])
    command = [sys.executable, "-IBc", _CALL, folder, function.__module__, function.__name__]
    return json.loads(execute(command, json.dumps(arguments)))
