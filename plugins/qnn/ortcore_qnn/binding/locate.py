"""Finding Qualcomm's libraries without importing anything of theirs."""

import importlib.util
import os
import platform
import sys
from pathlib import Path

INSTALL_HINT = (
    'run `pip install ".[qnn]"` in a clone of ortcore, set QNN_SDK_ROOT, or give backend_path'
)


def file_name(library: str) -> str:
    return f"{library}.dll" if sys.platform == "win32" else f"lib{library}.so"


def is_simulator() -> bool:
    """On x86 the HTP library computes on the CPU. Windows on ARM can emulate x86 with the NPU."""
    if sys.platform == "win32" and "qualcomm" in platform.processor().lower():
        return False
    return platform.machine().lower() in ("x86_64", "amd64")


def find_backend(backend_path: str | None = None) -> Path | None:
    """The library: at `backend_path` if that has a folder, else in the SDK, else in the wheel."""
    given = Path(backend_path or "")
    if len(given.parts) > 1 or given.is_file():
        return given.resolve() if given.is_file() else None
    # Programs hard-code one system's name for it.
    is_htp = given.name in ("", "QnnHtp.dll", "libQnnHtp.so")
    name = file_name("QnnHtp") if is_htp else given.name
    return next((f.resolve() / name for f in _folders() if (f / name).is_file()), None)


def _folders() -> list[Path]:
    folders = []
    if root := os.environ.get("QNN_SDK_ROOT"):
        machine = "x86_64" if platform.machine().lower() in ("x86_64", "amd64") else "aarch64"
        system = "windows" if sys.platform == "win32" else "linux"
        folders += sorted(Path(root, "lib").glob(f"{machine}-*{system}*"), reverse=True)
    spec = importlib.util.find_spec("onnxruntime_qnn")
    for package in map(Path, spec.submodule_search_locations or () if spec else ()):
        folders += [package, *sorted(p.parent for p in package.glob(f"*/**/{file_name('QnnHtp')}"))]
    return folders
