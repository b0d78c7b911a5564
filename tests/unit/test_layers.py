import ast
import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "scanner"
ROWS = re.findall(r"^\| `(\w+)/?` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
LAYERS = ROWS[: ROWS.index("cli") + 1]
MODULES = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or path.name[0] != "_"]
NAMEDTUPLE = {"_asdict", "_fields", "_replace"}  # public, in spite of their names


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_tree_is_the_documented_layers():
    assert sorted(LAYERS) == sorted(set(map(layer_of, MODULES)))


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_the_layers(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - ({"agent"} if layer == "neutron" else set())
    for path in (path for path in MODULES if layer_of(path) == layer):
        used = {name.split(".")[1] for name in imports(path) if name.startswith("scanner.")}

        assert used & set(LAYERS) <= allowed, path


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_uses_private_names_from_outside_unless_the_patches_list_them(layer):
    paths = [path for path in MODULES if layer_of(path) == layer]
    own, used = set(), set()
    for node in (node for path in paths for node in nodes(path)):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            own.add(node.target.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (own if is_own else used).add(node.attr)
    imported = {part for path in paths for name in imports(path) for part in name.split(".")}
    listed = re.findall(r"`(_\w+)`", (PACKAGE / "neutron/patches.py").read_text())

    assert set(filter(is_private, (used - own) | imported)) <= {
        *NAMEDTUPLE,
        "_socket",
        "_exit",
        *listed,
    }
