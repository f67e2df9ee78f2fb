"""The provider. Its other modules, and OpenVINO, are imported when a session uses it."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortcore.plugin import (
    CACHE_ENTRY,
    Claim,
    Compiled,
    Context,
    EPFail,
    Executable,
    Needs,
    Partition,
    Provider,
    Refusal,
)
from ortcore_openvino import sdk
from ortcore_openvino.options import INT8_OPS, OpenVINOOptions
from ortcore_openvino.running.background import Budget

if TYPE_CHECKING:
    import onnx_ir as ir

    from ortcore_openvino.running.store import Store

_RECURRING_CALLS = 4


class OpenVINOProvider(Provider):
    name = "OpenVINOExecutionProvider"
    Options = OpenVINOOptions
    cpu_chain_rank = 10
    exports = True
    # Its compiler's time grows with the square of a graph's size, which shows from about here.
    max_partition_nodes = 4000

    def __init__(self, options: OpenVINOOptions) -> None:
        from ortcore_openvino.device import Target

        super().__init__(options)
        try:
            sdk.core()
        except (ImportError, OSError, RuntimeError) as error:
            raise EPFail(f"OpenVINO is installed but does not load: {error}") from error
        self._target = Target(options)
        self._budget = Budget(options.specialize_bytes)
        self._store: Store | None = None
        self.device = self._target.name
        self.needs = Needs.SHAPES if self._target.needs_fixed_shapes else Needs.RANKS

    @classmethod
    def unavailable(cls) -> str | None:
        if importlib.util.find_spec("openvino") is None:
            return "the openvino package is missing; install ortcore with the `openvino` extra"
        return None

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        core = sdk.core()
        devices = [
            f"{device} ({core.get_property(device, 'FULL_DEVICE_NAME').strip()})"
            for device in core.available_devices
        ]
        return {"version": sdk.openvino().get_version(), "devices": devices}

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        from ortcore_openvino.claims import operators

        return operators()

    @classmethod
    def tunings(cls) -> Sequence[Mapping[str, Any]]:
        core = sdk.core()
        found: list[dict[str, Any]] = []
        for device in core.available_devices:
            able = core.get_property(device, "OPTIMIZATION_CAPABILITIES")
            precisions = [name for name in ("BF16", "FP16") if name in able]
            if device == "CPU":
                narrow = [{"precision": name} for name in precisions]
                rest: list[dict[str, Any]] = [{}, {"num_of_threads": 1}]
                rest += narrow
                rest += [{**base, "int8_ops": list(INT8_OPS)} for base in ({}, *narrow)]
                rest.append({"fuse_dynamic_quantization": True})
                found += [{"specialize_after": _RECURRING_CALLS, **options} for options in rest]
            else:
                exact = ["FP32"] if "FP32" in able else []
                found += [{"device_type": device, "precision": p} for p in exact + precisions]
        return found

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        from ortcore_openvino.claims import refusal
        from ortcore_openvino.folding import Folding
        from ortcore_openvino.running.saved import why_unusable

        folding = Folding()
        for node in free:
            if node.op_type == "DynamicQuantizeLSTM" and not self.options.fuse_dynamic_quantization:
                yield Refusal(node, "inexact", "OpenVINO would not quantize it as written")
            elif (saved := Compiled.of(node)) is None:
                yield refusal(node, graph, context) or folding.refusal(node) or Claim(node)
            elif reason := why_unusable(saved, self._target):
                yield Refusal(node, "context", reason)
            else:
                yield Claim(node)

    def compile(self, part: Partition, context: Context) -> Executable:
        from ortcore_openvino.running.executables import compile_partition

        store = self._store_for(context)
        return compile_partition(part.graph, self._target, self._budget, store, context)

    def _store_for(self, context: Context) -> Store | None:
        folder = self.options.cache_dir or context.config.get(CACHE_ENTRY)
        if folder and self._store is None:
            from ortcore_openvino.running.store import Store

            self._store = Store(folder, self._target, context)
        return self._store

    def close(self) -> None:
        self._store = None
