"""Commands from other packages, which are installed as a module and a dist-info folder."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import ortcore
from ortcore.planning import discovery
from ortcore.plugin import hookimpl
from ortcore_cli import main

pytestmark = pytest.mark.usefixtures("files")

DOCS = (Path(__file__).parents[3] / "docs/tools.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"## Adding a command.*?```python\n(.*?)```", DOCS, re.DOTALL)[1]


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.delenv("ORTCORE_PLUGINS", raising=False)
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        (tmp_path / f"outside_{name}.py").write_text(source)
        info = tmp_path / f"outside_{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: outside_{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ortcore]\n{name} = outside_{name}\n")
        monkeypatch.syspath_prepend(tmp_path)  # Also clears the import system's caches.
        discovery._discover.cache_clear()

    yield write
    discovery._discover.cache_clear()
    for module in [name for name in sys.modules if name.startswith("outside_")]:
        del sys.modules[module]


def printed_on_exit(capsys, *arguments, status):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == status
    return "".join(capsys.readouterr())


def test_the_documented_example_adds_a_command(install, command, capsys):
    install("inputs", EXAMPLE)
    assert command("inputs model.onnx") == "x\n"
    assert command("inputs model.onnx --json") == ["x"]
    assert command("inputs absent.onnx --json", status=1)["type"] == "NoSuchFile"
    assert "list a model's inputs" in printed_on_exit(capsys, "--help", status=0)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import an_absent_sdk", "No module named 'an_absent_sdk'"),
        (EXAMPLE.replace("return [Inputs()]", "raise KeyError('oops')"), "KeyError('oops')"),
        (EXAMPLE.replace("[Inputs()]", "7"), "not iterable"),
        (EXAMPLE.replace('"inputs"', '"--two words"'), "must be one word"),
        (EXAMPLE.replace("def run", "def walk"), "needs a `summary`, `add_arguments` and `run`"),
        (EXAMPLE.replace('"inputs"', '"run"'), "there is a command 'run' already"),
        (EXAMPLE.replace("dumps(names)", "dumps(0)"), "there is a command 'inputs' already"),
    ],
    ids=["import", "hook", "result", "name", "member", "built-in", "outside"],
)
def test_a_faulty_plugin_breaks_no_other_command(install, command, capsys, source, reason):
    install("inputs", EXAMPLE)
    install("unsound", source)
    assert command("inputs model.onnx --json") == ["x"]
    assert command("run model.onnx --json")["outputs"][0]["name"] == "y"
    for arguments, status in ("--help", 0), ("absent", 2):
        text = printed_on_exit(capsys, arguments, status=status)
        assert "Plugin 'unsound'" in text and reason in text


def test_the_plugins_variable_spares_built_in_commands(install, command, capsys, monkeypatch):
    install("inputs", EXAMPLE)
    monkeypatch.setenv("ORTCORE_PLUGINS", "numpy")
    assert "invalid choice" in printed_on_exit(capsys, "inputs", "model.onnx", status=2)
    assert "inputs" in command("providers --json")["disabled_plugins"]


def test_a_registered_plugin_adds_commands(command, capsys):
    def make(name, add_arguments):
        members = {"summary": "100% new", "add_arguments": add_arguments, "run": lambda _: 4}
        return types.SimpleNamespace(name=name, **members)

    plugin = types.ModuleType("registered")
    commands = [make("sound", lambda _: None), make("unsound", lambda _: 1 / 0)]
    plugin.ortcore_commands = hookimpl(lambda: commands)
    ortcore.register_plugin("registered", plugin)
    try:
        assert command("sound", status=4) == ""
        assert "ZeroDivisionError" in command("unsound", status=1)
        assert "100% new" in printed_on_exit(capsys, "--help", status=0)
    finally:
        discovery.unregister_plugin("registered")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--version"], {"pluggy", "numpy"}),
        (["run", "--help"], {"ortcore_numpy", "ray"}),
        (["providers"], {"ortcore.api", "ortcore.planning.opening"}),
    ],
)
def test_start_up_imports_only_what_is_needed(arguments, unwanted):
    program = "import atexit, sys, ortcore_cli; atexit.register(lambda: print(*sys.modules))\n"
    line = [sys.executable, "-c", program + "ortcore_cli.main()", *arguments]
    loaded = subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()
    assert "ortcore_cli" in loaded and unwanted.isdisjoint(loaded)
