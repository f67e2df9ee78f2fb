"""The provider's options. Those in CamelCase, and `flags`, are ONNX Runtime's."""

import enum
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ortcore.plugin import ProviderOptions

Range = tuple[int, int]

_LONGEST_AXIS = 2**24


class _Flag(enum.IntFlag):
    USE_NONE = 0
    USE_CPU_ONLY = 0x01
    ENABLE_ON_SUBGRAPH = 0x02
    ONLY_ENABLE_DEVICE_WITH_ANE = 0x04
    ONLY_ALLOW_STATIC_INPUT_SHAPES = 0x08
    CREATE_MLPROGRAM = 0x10
    USE_CPU_AND_GPU = 0x20


@dataclass(frozen=True, kw_only=True)
class CoreMLOptions(ProviderOptions):
    ModelFormat: Literal["MLProgram", "NeuralNetwork"] = "MLProgram"
    MLComputeUnits: Literal["ALL", "CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine"] = "ALL"
    RequireStaticInputShapes: bool = False
    EnableOnSubgraphs: bool = False
    SpecializationStrategy: Literal["Default", "FastPrediction"] = "Default"
    ProfileComputePlan: bool = False
    AllowLowPrecisionAccumulationOnGPU: bool = False
    ModelCacheDirectory: str = ""
    flags: str = ""

    precision: Literal["FP32", "FP16"] = "FP32"
    dynamic_shapes: Literal["ranges", "specialize"] = "ranges"
    # The sizes that a dynamic axis may have: an input's first axis, any other, and by name.
    batch_range: str = "1:256"
    size_range: str = "1:2048"
    ranges: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for text in (self.batch_range, self.size_range, *self.ranges.values()):
            _parse_range(text)
        if _Flag.USE_CPU_ONLY | _Flag.USE_CPU_AND_GPU in _parse_flags(self.flags):
            raise ValueError("flags has both COREML_FLAG_USE_CPU_ONLY and USE_CPU_AND_GPU.")

    @property
    def compute_units(self) -> str:
        flags = _parse_flags(self.flags)
        if _Flag.USE_CPU_ONLY in flags:
            return "CPUOnly"
        return "CPUAndGPU" if _Flag.USE_CPU_AND_GPU in flags else self.MLComputeUnits

    @property
    def static_only(self) -> bool:
        flagged = _Flag.ONLY_ALLOW_STATIC_INPUT_SHAPES in _parse_flags(self.flags)
        return self.RequireStaticInputShapes or flagged

    @property
    def in_bodies(self) -> bool:
        return self.EnableOnSubgraphs or _Flag.ENABLE_ON_SUBGRAPH in _parse_flags(self.flags)

    @property
    def needs_neural_engine(self) -> bool:
        return _Flag.ONLY_ENABLE_DEVICE_WITH_ANE in _parse_flags(self.flags)

    @property
    def may_use_neural_engine(self) -> bool:
        return self.precision == "FP16" and self.compute_units in ("ALL", "CPUAndNeuralEngine")

    def range_of(self, axis: int, name: str | None) -> Range:
        default = self.size_range if axis else self.batch_range
        return _parse_range(self.ranges.get(name or "", default))


def _parse_range(given: object) -> Range:
    """From "1:8", or a pair."""
    parts = given.split(":") if isinstance(given, str) else given
    if isinstance(parts, list | tuple) and len(parts) == 2:
        low, high = (int(part) if str(part).strip().isdecimal() else 0 for part in parts)
        if 1 <= low <= high <= _LONGEST_AXIS:
            return low, high
    raise ValueError(f"the range {given!r} must be LOW:HIGH, from 1 to at most {_LONGEST_AXIS}.")


def _parse_flags(text: str) -> _Flag:
    """Names or numbers, with anything between them."""
    flags = _Flag.USE_NONE
    for word in re.findall(r"-?\w+", text):
        name = word.removeprefix("COREML_FLAG_")
        if name in _Flag.__members__:
            flags |= _Flag[name]
        elif re.fullmatch(r"0|[1-9]\d*|0[xX][\da-fA-F]+", word) and int(word, 0) <= sum(_Flag):
            flags |= int(word, 0)
        else:
            valid = ", ".join(f"COREML_FLAG_{name}" for name in _Flag.__members__)
            raise ValueError(f"flags has {word!r}. Valid flags: {valid}.")
    return flags
