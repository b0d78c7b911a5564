"""Sums up the logic of some methods, whatever their comments, layout and log lines."""

from __future__ import annotations

import ast
import inspect
import zlib
from collections.abc import Iterable
from typing import Any


def fingerprint(instance: object, methods: Iterable[str]) -> int:
    """Take in each of `methods`, in each class that has it but ours."""
    owners = [c for c in type(instance).__mro__ if not c.__module__.startswith("scanner.")]
    parts: list[str] = []
    for method in methods:
        found = (vars(owner)[method] for owner in (instance, *owners) if method in vars(owner))
        parts += map(_logic_of_function, dict.fromkeys(map(inspect.unwrap, found)))
    return zlib.crc32(" ".join(parts).encode())


def logic_of(source: str) -> str:
    """Return the same text under each version of Python, which bytecode and `ast.dump` are not."""
    is_indented = source[:1].isspace()
    (node,) = ast.parse(f"if 1:\n{source}" if is_indented else source).body
    return _spell(node.body[0] if isinstance(node, ast.If) else node)


def _logic_of_function(function: Any) -> str:
    try:
        return logic_of(inspect.getsource(function))
    except (OSError, TypeError, SyntaxError, ValueError):  # what cannot be read is not known
        return "?"


def _spell(node: object) -> str:
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, list):
        return " ".join(_spell(each) for each in node if not _does_nothing(each))
    if isinstance(node, ast.AST):
        fields = ((name, _spell(value)) for name, value in ast.iter_fields(node) if value)
        return f"{type(node).__name__}({' '.join(f'{n}=[{v}]' for n, v in sorted(fields) if v)})"
    return str(node)


def _does_nothing(node: object) -> bool:
    if isinstance(node, ast.If):  # as around a log line
        acts = any(isinstance(n, (ast.Call, ast.NamedExpr)) for n in ast.walk(node.test))
        is_idle = all(map(_does_nothing, [*node.body, *node.orelse]))
        return is_idle and (not acts or _is_log_call(node.test))
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) or _is_log_call(node.value)
    return isinstance(node, ast.Pass)


def _is_log_call(node: ast.expr) -> bool:
    method = node.func if isinstance(node, ast.Call) else None
    return isinstance(method, ast.Attribute) and getattr(method.value, "id", None) == "LOG"
