"""ONNX Runtime's module-level functions, and the process-wide choices that they make."""

import operator
import platform
from collections.abc import Mapping
from dataclasses import dataclass

from ortcore.api.devices import OrtArenaCfg, OrtMemoryInfo
from ortcore.contract.errors import warn
from ortcore.planning.discovery import catalog, why_unavailable
from ortcore.planning.selection import CPU, available_providers


@dataclass
class ProcessSettings:
    shared_threads: int = 0
    seed: int | None = None


PROCESS = ProcessSettings()


def get_available_providers() -> list[str]:
    """The providers that work here, in a good order for a `providers` list."""
    return available_providers()


def get_all_providers() -> list[str]:
    """Every installed plugin's providers, whether or not they work here."""
    return [*reversed(catalog().providers), CPU]


def get_version_string() -> str:
    import importlib.metadata

    return importlib.metadata.version("ortcore")


def get_build_info() -> str:
    providers = ", ".join(get_all_providers())
    return f"ortcore Build Info: version {get_version_string()}, providers: {providers}"


def print_debug_info() -> None:
    print(get_build_info())
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for name, kind in catalog().providers.items():
        print(f"{name}: {why_unavailable(kind) or 'available'}")
    for name, failure in catalog().failures.items():
        print(f"plugin {name!r} {failure}")


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Size the pool that later sessions with `use_per_session_threads = False` share."""
    PROCESS.shared_threads = operator.index(intra_op_num_threads)


def set_seed(seed: int, /) -> None:
    """Seed the random operators of later sessions, where the model gives them no seed."""
    PROCESS.seed = operator.index(seed)


def register_execution_provider_library(registration_name: str, library_path: str, /) -> None:
    """Providers come from installed plugins, so this only checks that there is one by the name."""
    if registration_name not in catalog().providers:
        warn(
            f"{library_path} is not loaded: it is built for ONNX Runtime. ortcore's providers come "
            f"from plugins, and {catalog().why_missing(registration_name)}."
        )


def unregister_execution_provider_library(registration_name: str, /) -> None:
    """Accepted. No library was loaded."""


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg, /) -> None:
    """Accepted. Each provider manages its own memory."""


def create_and_register_allocator_v2(
    provider: str, memory_info: OrtMemoryInfo, options: Mapping[str, str], arena: OrtArenaCfg, /
) -> None:
    """Accepted. Each provider manages its own memory."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Accepted. Each plugin finds its own libraries."""


def enable_telemetry_events() -> None:
    """Accepted. ortcore has no telemetry."""


def disable_telemetry_events() -> None:
    """Accepted. ortcore has no telemetry."""


def has_collective_ops() -> bool:
    return False
