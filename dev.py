"""Run the demo or the checks in an environment of their own. Needs only Python and pip.

python dev.py demo [QUERY [SENTENCE...]]    rank sentences with MiniLM
python dev.py test [PYTEST ARGUMENTS]       run the tests
python dev.py zoo [--match REGEX ...]       export ordinary models and run them beside ONNX Runtime
python dev.py field [--only WORD ...]       build everyday models and race ONNX Runtime on them
python dev.py lint                          run ruff and mypy, and print the size of each part
"""

import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def environment(name: str, extras: list[str], groups: list[str]) -> str:
    """The Python of the virtual environment `name`, installed afresh if its needs have changed."""
    import tomllib

    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    declared = tomllib.loads(project)["dependency-groups"]
    folder = ROOT / name
    python = str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    stamp, wanted = folder / "installed-for.txt", f"{ROOT}\n{sys.version}\n{project}"
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
        print(f"Installing into {name}; this happens once.", flush=True)
        venv.create(folder, with_pip=True)
        packages = [package for group in groups for package in declared[group]]
        options = ["--quiet", "--disable-pip-version-check", "--editable"]
        checkout = f".[{','.join(extras)}]" if extras else "."
        run(python, "-m", "pip", "install", *options, checkout, *packages)
        stamp.write_text(wanted, encoding="utf-8")
    # An editable install has no bytecode, and without that each process starts much later.
    run(python, "-m", "compileall", "-q", "core", "plugins", "frontends")
    return python


def test_environment() -> str:
    """With every SDK that has wheels here. Tests skip those that are missing."""
    extras, groups = ["openvino", "cluster", "images", "serve", "text", "webgpu"], ["demo", "test"]
    if sys.platform != "win32":
        extras.append("coreml")
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        extras.append("qnn")
        groups.append("test-cuda")
    return environment(".venv", extras, groups)


def run(*command: str) -> None:
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)


def print_sizes() -> None:
    """Lines of Python in each part, so that growth is seen."""
    core = ROOT / "core/ortcore"
    minimal = [core / name for name in ("contract", "planning", "runtime")]
    rest = [core / name for name in ("graph", "kit", "api", "testing")]
    groups = {
        "minimal core": minimal,
        "rest of the core": rest,
        "frontends": sorted(ROOT.glob("frontends/*")),
        "plugins": sorted(ROOT.glob("plugins/*")),
    }
    sizes = {g: {part.name: lines(part) for part in parts} for g, parts in groups.items()}
    sizes["rest of the core"]["public face"] = lines(core) - sum(map(lines, minimal + rest))
    for group, parts in sizes.items():
        listed = ", ".join(f"{name} {count:,}" for name, count in parts.items())
        print(f"{sum(parts.values()):7,} {group}: {listed}")
    print(f"{sum(sum(parts.values()) for parts in sizes.values()):7,} lines in all")


def lines(folder: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in folder.rglob("*.py"))


def main(task: str = "", *arguments: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("ortcore needs Python 3.11 or later.")
    if task == "demo":
        python = environment(".venv-demo", [], ["demo"])
        run(python, "examples/rank_sentences.py", *arguments)
    elif task == "test":
        # BLAS threads spin while they wait, which would starve the other worker.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        parallel = ("--numprocesses=2", "--dist=loadfile", "--durations=10")
        run(test_environment(), "-m", "pytest", *(arguments or parallel))
    elif task == "zoo":
        run(environment(".venv-zoo", ["openvino"], ["export"]), "-m", "tests.zoo", *arguments)
    elif task == "field":
        python = environment(".venv-field", ["openvino"], ["demo", "field"])
        run(python, "-m", "benchmarks.field", *arguments)
    elif task == "lint":
        python = test_environment()
        run(python, "-m", "ruff", "check")
        run(python, "-m", "ruff", "format", "--check")
        run(python, "-m", "mypy")
        print_sizes()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
