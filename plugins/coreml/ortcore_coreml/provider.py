"""The provider. Its other modules, and coremltools, are imported when a session uses it."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortcore.plugin import (
    Claim,
    Context,
    EPFail,
    Executable,
    Partition,
    Provider,
    Refusal,
    Saved,
    warn,
)
from ortcore_coreml import sdk
from ortcore_coreml.options import CoreMLOptions

if TYPE_CHECKING:
    import onnx_ir as ir


class CoreMLProvider(Provider):
    name = "CoreMLExecutionProvider"
    Options = CoreMLOptions
    hardware = "NPU"

    @classmethod
    def cannot_compile(cls) -> str | None:
        if not sdk.is_installed():
            return "the coremltools package is missing; install ortcore with the `coreml` extra"
        return None

    @classmethod
    def unavailable(cls) -> str | None:
        if (version := sdk.macos_version()) is None:
            return (
                "Core ML runs only on macOS; with the `coreml` extra, `ortcore explain` and "
                "`ortcore compile` work here"
            )
        if version < sdk.OLDEST_MACOS:
            return f"it needs macOS {sdk.OLDEST_MACOS} or later, and this is {version}"
        return cls.cannot_compile()

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        return {"version": importlib.metadata.version("coremltools")}

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        from ortcore_coreml.builders import BUILDERS

        return {(kernel.domain, kernel.op_type) for kernel in BUILDERS}

    @classmethod
    def tunings(cls) -> Sequence[Mapping[str, Any]]:
        return [
            {"dynamic_shapes": "specialize"},
            {"MLComputeUnits": "CPUOnly"},
            {"precision": "FP16"},
            {"precision": "FP16", "dynamic_shapes": "specialize"},
        ]

    def __init__(self, options: CoreMLOptions) -> None:
        from ortcore_coreml.claims import TrialBuilder
        from ortcore_coreml.running import framework

        super().__init__(options)
        try:
            is_whole = sdk.can_write_weights()
        except (ImportError, OSError) as error:
            raise EPFail(f"coremltools is installed but does not load: {error}") from error
        if not is_whole:
            raise EPFail("coremltools lacks its native parts; use a Python that it has a wheel for")
        if not self.unavailable():
            framework.check_device(options)
        if options.ModelFormat == "NeuralNetwork":
            warn(f"{self.name} always writes ML Programs: ModelFormat NeuralNetwork is ignored.")
        self.device = f"Core ML ({options.compute_units})"
        self._trials = TrialBuilder(options)

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        return [self._trials.refusal(node, context) or Claim(node) for node in free]

    def compile(self, part: Partition, context: Context) -> Executable:
        from ortcore_coreml.compiler import compile_partition

        return compile_partition(part.graph, self.options, context)

    def save(self, part: Partition, context: Context, folder: Path) -> Saved:
        from ortcore_coreml.compiler import save_partition

        return save_partition(part.graph, self.options, context, folder)
