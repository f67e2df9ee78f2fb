"""Everything that needs a Mac: compiling a package, loading it, and asking about devices.

`MLModel` reports a failure to compile only as a warning, and raises at the first prediction.
`compile_model` and `CompiledMLModel` reach the same native calls and let their errors through.
"""

import contextlib
import importlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortcore.plugin import CompileError, Context, EPFail, warn
from ortcore_coreml import sdk
from ortcore_coreml.interface import Interface
from ortcore_coreml.options import CoreMLOptions

_OLDEST_WITH_HINTS = 15
_UNITS = {
    "ALL": "ALL",
    "CPUOnly": "CPU_ONLY",
    "CPUAndGPU": "CPU_AND_GPU",
    "CPUAndNeuralEngine": "CPU_AND_NE",
}


def check_device(options: CoreMLOptions) -> None:
    if _asked_hints(options) and not _takes_hints():
        warn(
            "SpecializationStrategy and AllowLowPrecisionAccumulationOnGPU have no effect before "
            f"macOS {_OLDEST_WITH_HINTS}."
        )
    if options.needs_neural_engine:
        devices = importlib.import_module("coremltools.models.compute_device")
        found = devices.MLComputeDevice.get_all_compute_devices()
        if not any(isinstance(device, devices.MLNeuralEngineComputeDevice) for device in found):
            raise EPFail("flags asks for a Neural Engine, and this Mac has none")


def _takes_hints() -> bool:
    return (sdk.macos_version() or 0) >= _OLDEST_WITH_HINTS


def _asked_hints(options: CoreMLOptions) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    if options.SpecializationStrategy == "FastPrediction":
        hints["specializationStrategy"] = sdk.coremltools().SpecializationStrategy.FastPrediction
    if options.AllowLowPrecisionAccumulationOnGPU:
        hints["allowLowPrecisionAccumulationOnGPU"] = True
    return hints


def _hints(interface: Interface, options: CoreMLOptions) -> dict[str, Any]:
    hints = _asked_hints(options)
    # Without this hint a flexible program may stay off the Neural Engine. With it, each change of
    # shape is slow, so it is given only to programs that the Neural Engine could run.
    if interface.is_flexible and options.may_use_neural_engine:
        hints["reshapeFrequency"] = sdk.coremltools().ReshapeFrequency.Infrequent
    return hints


@contextlib.contextmanager
def _native_errors(action: str) -> Iterator[None]:
    """Core ML's errors are RuntimeError, or plain Exception if it is missing. Others are bugs."""
    try:
        yield
    except Exception as error:
        if type(error) not in (RuntimeError, Exception):
            raise
        raise CompileError(f"Core ML cannot {action} it: {sdk.brief(error)}") from error


def compile_package(package: Path, destination: Path) -> Path:
    with _native_errors("compile"):
        sdk.coremltools().models.utils.compile_model(str(package), str(destination))
    return destination


def load(compiled: Path, interface: Interface, options: CoreMLOptions, context: Context) -> Any:
    ct = sdk.coremltools()
    units = ct.ComputeUnit[_UNITS[options.compute_units]]
    hints = _hints(interface, options) if _takes_hints() else {}
    with _native_errors("load"):
        model = ct.models.CompiledMLModel(str(compiled), units, optimization_hints=hints or None)
    if options.ProfileComputePlan:
        _log_plan(compiled, units, context)
    return model


def _log_plan(compiled: Path, units: Any, context: Context) -> None:
    plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
    try:
        plan = plans.load_from_path(str(compiled), units)
    except Exception as error:  # The kind depends on the version of macOS.
        warn(f"ProfileComputePlan has no effect: {sdk.brief(error)}")
        return
    counts = Counter(
        (operation.operator_name, type(usage.preferred_compute_device).__name__)
        for operation in plan.model_structure.program.functions["main"].block.operations
        if (usage := plan.get_compute_device_usage_for_mlprogram_operation(operation))
    )
    for (name, device), count in counts.items():
        context.log.warning("Core ML plans %d %s on %s", count, name, device)
