"""Everything that needs a Mac: compiling a package, loading it, and asking about devices.

`MLModel` reports a failure to compile only as a warning, and raises at the first prediction.
`compile_model` and `CompiledMLModel` reach the same native calls and let their errors through.
"""

import importlib
from collections import Counter
from pathlib import Path
from typing import Any

from ortcore.plugin import CompileError, Context, EPFail, warn
from ortcore_coreml import sdk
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


def compile_package(package: Path, destination: Path) -> Path:
    try:
        sdk.coremltools().models.utils.compile_model(str(package), str(destination))
    except OSError:
        raise
    except Exception as error:  # coremltools raises plain Exception.
        raise CompileError(f"Core ML cannot compile it: {sdk.brief(error)}") from error
    return destination


def load(compiled: Path, options: CoreMLOptions, context: Context) -> Any:
    ct = sdk.coremltools()
    units = ct.ComputeUnit[_UNITS[options.compute_units]]
    hints = _asked_hints(options) if _takes_hints() else {}
    try:
        model = ct.models.CompiledMLModel(str(compiled), units, optimization_hints=hints or None)
    except Exception as error:
        raise CompileError(f"Core ML cannot load it: {sdk.brief(error)}") from error
    if options.ProfileComputePlan:
        _log_plan(compiled, units, context)
    return model


def _log_plan(compiled: Path, units: Any, context: Context) -> None:
    try:
        plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
        plan = plans.load_from_path(str(compiled), units)
        counts = Counter(
            (operation.operator_name, type(usage.preferred_compute_device).__name__)
            for operation in plan.model_structure.program.functions["main"].block.operations
            if (usage := plan.get_compute_device_usage_for_mlprogram_operation(operation))
        )
    except Exception as error:
        warn(f"ProfileComputePlan has no effect: {sdk.brief(error)}")
        return
    for (name, device), count in counts.items():
        context.log.warning("Core ML plans %d %s on %s", count, name, device)
