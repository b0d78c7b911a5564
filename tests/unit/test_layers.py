import re

from tests.helpers import ROOT

LAYERS = re.findall(r"^\| `(\w+)/?` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
ORDER = LAYERS[: LAYERS.index("cli") + 1]


def test_imports_point_down_the_documented_layers():
    for path in (ROOT / "scanner").rglob("*.py"):
        layer = path.relative_to(ROOT / "scanner").parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            imported = re.findall(r"^\s*from scanner\.(\w+)", path.read_text(), re.MULTILINE)

            assert set(imported) <= set(ORDER[: ORDER.index(layer) + 1]), path
