import ast
import re
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "scanner"
DOCS = (ROOT / "docs/architecture.md").read_text()


def table(heading):
    """Return the cells of each row under that heading of the first column."""
    lines = DOCS.partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [line.strip("| ").split(" | ") for line in lines]


def names(cell):
    return re.findall(r"`([\w/]+?)/?`", cell)


LAYERS = [name for row in table("in `scanner/`") for name in names(row[0])]
NEUTRON_LAYERS = [name for row in table("in `neutron/`") for name in names(row[0])]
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


NEUTRON = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in MODULES
    if layer_of(path) == "neutron" and path.name != "__init__.py"
}


def neutron_imports(module):
    found = (
        name if name in NEUTRON else name.rpartition(".")[0] for name in imports(NEUTRON[module])
    )
    return set(found) & NEUTRON.keys()


def test_imports_point_down_the_layers_inside_neutron():
    def rank(module):
        return NEUTRON_LAYERS.index(module.split(".")[2])

    assert sorted(NEUTRON_LAYERS) == sorted({module.split(".")[2] for module in NEUTRON})
    for module in NEUTRON:
        assert not [used for used in neutron_imports(module) if rank(used) > rank(module)], module


def test_no_modules_of_neutron_import_each_other():
    assert list(TopologicalSorter({m: neutron_imports(m) for m in NEUTRON}).static_order())


def prose(path):
    return " ".join(re.findall(r'(?s:""".*?""")|#.*', path.read_text()))


def test_each_rule_against_harm_is_where_the_docs_say():
    documented = {(row[0].strip("*"), name) for row in table("rule") for name in names(row[-1])}
    in_code = {
        (rule, module.removeprefix("scanner.neutron.").replace(".", "/"))
        for module, path in NEUTRON.items()
        for rule in re.findall(r"(?<![\w\])])\[([a-z']+(?: [a-z']+){1,3})\]", prose(path))
    }

    assert in_code == documented
