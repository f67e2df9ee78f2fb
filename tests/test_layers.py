"""Imports point down the layers of docs/architecture.md, and the core knows no vendor."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = ROOT / "core/ortcore"
PLUGINS = sorted(ROOT.glob("plugins/*/ortcore_*"))


def documented_layers():
    """The table's rows, from the top down, as sets of module names."""
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = text.split("## Layers")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return [set(re.findall(r"`(\w+)/?`", cell)) for cell in cells]


def imports(path):
    """Every module that the file imports, wherever in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def unit(path):
    return path.relative_to(CORE).parts[0].removesuffix(".py")


def test_every_module_has_a_documented_layer():
    assert {unit(path) for path in CORE.rglob("*.py")} == set().union(*documented_layers())


def test_imports_point_down_only():
    depth = {name: row for row, names in enumerate(documented_layers()) for name in names}
    faults = []
    for path in CORE.rglob("*.py"):
        for name in imports(path):
            package, target, *_ = [*name.split("."), "__init__"]
            target = target if target in depth else "__init__"
            if package == "ortcore" and target != unit(path) and depth[target] <= depth[unit(path)]:
                faults.append(f"{path.relative_to(CORE)} imports {name}")
    assert not faults


def test_no_modules_import_each_other():
    modules = {
        ".".join(["ortcore", *p.relative_to(CORE).with_suffix("").parts]): p
        for p in CORE.rglob("*.py")
    }
    edges = {
        module: {name.rpartition(".")[0] for name in imports(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert list(graphlib.TopologicalSorter(edges).static_order())


def test_the_core_imports_no_plugin_or_vendor():
    forbidden = re.compile(r"ortcore_\w+|openvino|cupy|cuda|coremltools|onnxruntime_qnn")
    for path in CORE.rglob("*.py"):
        packages = {name.split(".")[0] for name in imports(path)}
        assert not list(filter(forbidden.fullmatch, packages)), path
        assert "ray" not in packages or unit(path) == "cluster", path


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda path: path.name)
def test_plugins_use_only_the_public_contract(plugin):
    allowed = ["ortcore.plugin.", f"{plugin.name}."]
    if plugin.name == "ortcore_cuda":
        allowed.append("ortcore_numpy.")
    for path in plugin.rglob("*.py"):
        ours = [name for name in imports(path) if name.startswith("ortcore")]
        assert all(f"{name}.".startswith(tuple(allowed)) for name in ours), path


def test_the_product_never_imports_its_oracles():
    for path in (p for package in (CORE, *PLUGINS) for p in package.rglob("*.py")):
        for name in imports(path):
            assert not f"{name}.".startswith(("onnxruntime.", "onnx.reference.")), path
