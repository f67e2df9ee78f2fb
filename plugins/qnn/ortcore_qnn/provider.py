"""The provider. It imports the rest of the plugin only when a session uses it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortcore.plugin import Claim, Context, Executable, Needs, Partition, Provider, Refusal
from ortcore_qnn.binding.locate import INSTALL_HINT, find_backend, is_simulator
from ortcore_qnn.options import QnnOptions

if TYPE_CHECKING:
    import onnx_ir as ir


class QnnProvider(Provider):
    name = "QNNExecutionProvider"
    Options = QnnOptions
    hardware = "NPU"
    library_option = "backend_path"
    needs = Needs.SHAPES

    @classmethod
    def unavailable(cls) -> str | None:
        return None if find_backend() else f"Qualcomm's HTP library was not found: {INSTALL_HINT}"

    @classmethod
    def unlisted(cls) -> str | None:
        return (
            "on x86 it is a slow simulator, so it runs only when named" if is_simulator() else None
        )

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        return {"library": str(find_backend() or ""), "devices": [_device_name()]}

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        from ortcore_qnn.builders import BUILDERS

        return {(kernel.domain, kernel.op_type) for kernel in BUILDERS}

    def __init__(self, options: QnnOptions) -> None:
        from ortcore_qnn.compiler import Compiler

        super().__init__(options)
        self.device = _device_name()
        self._compiler = Compiler(options)

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        return self._compiler.claim(graph, free, context)

    def compile(self, part: Partition, context: Context) -> Executable:
        return self._compiler.compile(part.graph, context)

    def close(self) -> None:
        self._compiler.close()


def _device_name() -> str:
    return "HTP simulator" if is_simulator() else "HTP"
