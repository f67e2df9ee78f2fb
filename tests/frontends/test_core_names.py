import ast
import importlib
from pathlib import Path

from ortcore import frontend


def test_each_name_is_the_one_that_type_checkers_see():
    tree = ast.parse(Path(frontend.__file__).read_text(encoding="utf-8"))
    homes = {
        alias.name: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ortcore")
        for alias in node.names
    }
    assert sorted(homes) == sorted(frontend.__all__)
    for name, home in homes.items():
        assert getattr(frontend, name) is getattr(importlib.import_module(home), name)
