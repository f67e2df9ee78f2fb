"""Imports point down the layers of docs/architecture.md, and the core knows no vendor."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from ortcore import plugin

ROOT = Path(__file__).parents[1]
CORE = ROOT / "core/ortcore"
PLUGINS = sorted(ROOT.glob("plugins/*/ortcore_*"))
FRONTENDS = sorted(ROOT.glob("frontends/*/ortcore_*"))
PACKAGES = [CORE, *PLUGINS, *FRONTENDS]
FACE = "*.py"
VENDORS = r"openvino|cupy|cuda|coremltools|onnxruntime_qnn|llvmlite|wgpu"


def documented_layers():
    """The table's rows for the core, from the top down, as sets of names."""
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = text.split("## Layers")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    assert len(cells) <= 8
    return [found for cell in cells if (found := set(re.findall(r"`ortcore/([\w.*]+)/?`", cell)))]


def imports(path, *, typing_too=True):
    """Every module that the file imports, wherever in it, or a name within that module."""
    pending = [ast.parse(path.read_text(encoding="utf-8"))]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif typing_too or getattr(getattr(node, "test", None), "id", "") != "TYPE_CHECKING":
            pending += ast.iter_child_nodes(node)


def imported_packages(path, **options):
    return {name.split(".")[0] for name in imports(path, **options)}


def part_of(name):
    """The folder of the core that a name within `ortcore` lies in."""
    return name if (CORE / name).is_dir() and name != "capi" else FACE


def part_of_file(path):
    return part_of(path.relative_to(CORE).parts[0])


def test_every_part_has_a_documented_layer():
    assert set(map(part_of_file, CORE.rglob("*.py"))) == set().union(*documented_layers())


def test_imports_point_down_only():
    depth = {name: row for row, names in enumerate(documented_layers()) for name in names}
    faults = []
    for path in CORE.rglob("*.py"):
        source = part_of_file(path)
        for name in imports(path):
            package, inner, *_ = [*name.split("."), "__init__"]
            target = part_of(inner)
            if package == "ortcore" and target != source and depth[target] <= depth[source]:
                faults.append(f"{path.relative_to(CORE)} imports {name}")
    assert not faults


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_no_modules_import_each_other(package):
    modules = {
        ".".join(p.relative_to(package.parent).with_suffix("").parts): p
        for p in package.rglob("*.py")
    }
    edges = {
        module: {n if n in modules else n.rpartition(".")[0] for n in imports(path)} & {*modules}
        for module, path in modules.items()
    }
    assert list(graphlib.TopologicalSorter(edges).static_order())


def test_the_core_imports_no_plugin_or_vendor_and_only_its_face_names_a_frontend():
    frontends = {package.name for package in FRONTENDS}
    for path in CORE.rglob("*.py"):
        packages = imported_packages(path) - (frontends if part_of_file(path) == FACE else set())
        assert not [p for p in packages if re.fullmatch(rf"ortcore_\w+|ray|{VENDORS}", p)], path


@pytest.mark.parametrize("part", ["contract", "runtime"])
def test_running_needs_no_onnx(part):
    for path in (CORE / part).rglob("*.py"):
        assert not imported_packages(path, typing_too=part == "runtime") & {"onnx", "onnx_ir"}, path


def assert_imports_only(package, allowed):
    for path in package.rglob("*.py"):
        ours = [name for name in imports(path) if name.startswith("ortcore")]
        pattern = rf"({'|'.join([package.name, *allowed])})(\.|$)"
        assert [name for name in ours if not re.match(pattern, name)] == [], path


@pytest.mark.parametrize("package", PLUGINS, ids=lambda path: path.name)
def test_plugins_use_only_the_public_contract(package):
    borrowed = ["ortcore_numpy"] if package.name == "ortcore_cuda" else []
    assert_imports_only(package, [r"ortcore\.plugin", *borrowed])


@pytest.mark.parametrize("frontend", FRONTENDS, ids=lambda path: path.name)
def test_frontends_use_only_the_public_face(frontend):
    inner = "|".join(sorted(set(map(part_of_file, CORE.rglob("*.py"))) - {FACE}))
    assert_imports_only(frontend, ["ortcore$", rf"ortcore\.(?!({inner})\b)\w+"])
    for path in frontend.rglob("*.py"):
        assert not [p for p in imported_packages(path) if re.fullmatch(VENDORS, p)], path


def test_the_product_never_imports_its_oracles():
    for path in (p for package in PACKAGES for p in package.rglob("*.py")):
        for name in imports(path):
            assert not f"{name}.".startswith(("onnxruntime.", "onnx.reference.")), path


def test_every_name_that_plugins_get_is_documented():
    pages = [
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("plugins.md", "kit.md")
    ]
    shown = {
        w for page in pages for code in page.split("`")[1::2] for w in re.findall(r"\w+", code)
    }
    classes = plugin.Provider, plugin.Executable, plugin.Memory, plugin.RunContext
    members = {name for kind in classes for name in vars(kind) if not name.startswith("_")}
    assert {*plugin.__all__, *members, *plugin.Context.__dataclass_fields__} - shown == set()
