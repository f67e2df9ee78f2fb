"""Which nodes Core ML takes. Each is built on trial, so the builders alone decide."""

from collections.abc import Hashable

import onnx_ir as ir

from ortcore.plugin import (
    Context,
    Refusal,
    Unsupported,
    attributes,
    constant,
    dims,
    inconsistency,
    is_read,
    shape_operands,
    static_shape,
)
from ortcore_coreml.lowering import building, check_values, find_builder
from ortcore_coreml.mil.tensor import Dynamic
from ortcore_coreml.options import CoreMLOptions

# For a float32 constant with more elements than this, only the shape affects a claim.
_MAX_SETTINGS = 64


class TrialBuilder:
    """Remembers each verdict, since layers repeat, and nodes are offered again for new shapes."""

    def __init__(self, options: CoreMLOptions) -> None:
        self._options = options
        self._verdicts: dict[Hashable, tuple[str, str] | None] = {}

    def refusal(self, node: ir.Node, context: Context) -> Refusal | None:
        try:
            find_builder(node)
            self._check_place(node, context)
            check_values(node)
        except Unsupported as error:
            return error.refusal(node)
        signature = self._signature(node)
        if signature not in self._verdicts:
            self._verdicts[signature] = self._trial(node, context)
        verdict = self._verdicts[signature]
        return Refusal(node, *verdict) if verdict else None

    def _check_place(self, node: ir.Node, context: Context) -> None:
        if context.in_body and not self._options.in_bodies:
            raise Unsupported("it is in a body, and EnableOnSubgraphs is not set", "option")
        if not (fed := _fed(node)):
            raise Unsupported("all its inputs are constant", "constant")
        if self._options.static_only and None in map(static_shape, fed):
            raise Unsupported(
                "it has a dynamic input, and RequireStaticInputShapes is set", "shape"
            )

    def _trial(self, node: ir.Node, context: Context) -> tuple[str, str] | None:
        """A node that waits for a call's shapes is claimed, and offered again with them."""
        fed = _fed(node)
        operands = (node.inputs[position] for position in shape_operands(node))
        if any(value in fed and dims(value) == (0,) for value in operands):
            return None
        inputs = {f"input{position}": value for position, value in enumerate(fed)}
        try:
            with building(inputs, self._options, context) as (_, lowering):
                lowering.lower(node)
                for value in filter(is_read, node.outputs):
                    lowering.to_port(value)
        except Dynamic:
            return None
        except Unsupported as error:
            return error.code, str(error)
        return None

    def _signature(self, node: ir.Node) -> Hashable:
        given = [
            (name, value.tobytes() if hasattr(value, "tobytes") else repr(value))
            for name, value in attributes(node, defaults=False).items()
        ]
        values = [*node.inputs, *(value if is_read(value) else None for value in node.outputs)]
        described = (value and (value.dtype, dims(value), self._content(value)) for value in values)
        return node.domain, node.op_type, node.version, inconsistency(node), *given, *described

    def _content(self, value: ir.Value) -> Hashable:
        if (array := constant(value)) is None:
            return None
        if array.size <= _MAX_SETTINGS:
            return array.tobytes()
        is_plain = array.dtype.kind == "f" and self._options.precision == "FP32"
        return "weights" if is_plain else hash(array.tobytes())


def _fed(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys(v for v in node.inputs if v is not None and v.const_value is None))
