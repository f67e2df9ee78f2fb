import ast
import importlib
from pathlib import Path

import pytest

from ortcore import frontend, plugin


@pytest.mark.parametrize("face", [frontend, plugin])
def test_each_name_is_the_one_that_type_checkers_see(face):
    tree = ast.parse(Path(face.__file__).read_text(encoding="utf-8"))
    homes = {
        alias.name: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ortcore.")
        for alias in node.names
        if alias.name != "lazy_names"
    }
    own = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert sorted([*homes, *own]) == sorted(face.__all__)
    for name, home in homes.items():
        assert getattr(face, name) is getattr(importlib.import_module(home), name)
