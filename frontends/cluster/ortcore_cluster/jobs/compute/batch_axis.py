"""Whether an output has an entry for each row of a batch. Equal sizes alone do not show it."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ortcore.errors import OrtcoreError
from ortcore.frontend import RANDOM, Context, Model, Port, port_of, reads, walk
from ortcore_cluster.planning.costs import NOMINAL_LENGTH

Sizes: TypeAlias = Sequence[int | None] | None

_TRIAL_BATCHES = (5, 7)
# The sizes of these operators' outputs depend on values: they select, or stack any number of steps.
_SELECTING = ("Compress", "NonZero", "Unique", "NonMaxSuppression", "Loop")


class Axis(enum.Enum):
    # The first axis is that of the rows.
    ROWS = enum.auto()
    # The model's word is that it is. A run must show that it follows the rows.
    UNPROVEN = enum.auto()
    # Nothing is known. Rows run alone, and the first axis must then have one entry.
    UNKNOWN = enum.auto()
    # There is no such axis. Rows run alone, and each gets the whole output.
    NONE = enum.auto()


def batch_axes(model: Model, context: Context, fixed_batch: int | None) -> dict[str, Axis]:
    """Infers the outputs' shapes for two batch sizes. Where that fails, the model's word counts."""
    ports = {port.name: port for port in model.outputs}
    follows: dict[str, bool] = {}
    # Sizes for the other axes let more be inferred, unless the model cannot take those sizes.
    for length in (NOMINAL_LENGTH, None):
        if follows.keys() != ports.keys():
            small, large = (_inferred(model, context, batch, length) for batch in _TRIAL_BATCHES)
            for name in small.keys() & large.keys():
                if (verdict := _follows_batch(small[name], large[name])) is not None:
                    follows.setdefault(name, verdict)
    axes = {}
    for port, value in zip(model.outputs, model.graph.outputs):
        verdict, upstream = follows.get(port.name), list(_upstream(value))
        is_opaque = any(_is_opaque(node, context) for node in upstream)
        if verdict:
            axes[port.name] = Axis.ROWS
        elif any(map(_selects, upstream)):
            axes[port.name] = Axis.NONE if port.dtype else Axis.UNKNOWN
        elif fixed_batch:
            # A constant in a Reshape defeats the inference, so that has refuted nothing.
            axes[port.name] = _fixed_axis(port, fixed_batch, is_opaque=is_opaque)
        elif verdict is None:
            axes[port.name] = _declared_axis(port, model.inputs, is_opaque=is_opaque)
        else:
            axes[port.name] = Axis.NONE if port.dtype else Axis.UNKNOWN
    return axes


def _inferred(
    model: Model, context: Context, batch: int, length: int | None
) -> Mapping[str, Sizes]:
    shapes = {
        port.name: [batch, *(length if size is None else size for size in port.sizes[1:])]
        for port in model.inputs
        if port.sizes
    }
    try:
        graph = context.simplify(model.graph, shapes)
    except OrtcoreError:
        return {}
    return {p.name: port_of(_tensor_behind(v)).sizes for p, v in zip(model.outputs, graph.outputs)}


def _tensor_behind(value: ir.Value) -> ir.Value:
    """ZipMap makes a map of each of its input's rows."""
    while (node := value.producer()) and node.op_type in ("ZipMap", "Identity") and node.inputs[0]:
        value = node.inputs[0]
    return value


def _follows_batch(small: Sizes, large: Sizes) -> bool | None:
    if small is None or large is None or None in (*small[:1], *large[:1]):
        return None
    return (*small[:1], *large[:1]) == _TRIAL_BATCHES and small[1:] == large[1:]


def _selects(node: ir.Node) -> bool:
    return node.op_type in _SELECTING or "stopwords" in node.attributes


def _is_opaque(node: ir.Node, context: Context) -> bool:
    """Whether a second run may give other results."""
    operator = context.simplify.operators.get((node.domain, node.op_type))
    return node.op_type in RANDOM or bool(operator and operator.function)


def _fixed_axis(port: Port, batch: int, *, is_opaque: bool) -> Axis:
    if port.shape is not None and port.shape[:1] not in ((batch,), (None,)):
        return Axis.NONE
    return Axis.ROWS if batch == 1 or is_opaque or not port.dtype else Axis.UNPROVEN


def _declared_axis(port: Port, inputs: Sequence[Port], *, is_opaque: bool) -> Axis:
    names = {each.shape[0] for each in inputs if each.shape} - {None, ""}
    first, *others = port.shape or [None]
    if port.shape == () or (first and first not in names) or names.intersection(others):
        return Axis.NONE
    if is_opaque:
        return Axis.ROWS if first else Axis.UNKNOWN
    return Axis.UNPROVEN if port.dtype else Axis.ROWS


def _upstream(value: ir.Value) -> Iterator[ir.Node]:
    seen: set[ir.Node] = set()
    pending = [value]
    while pending:
        if (node := pending.pop().producer()) and node not in seen:
            seen.add(node)
            pending += reads(node)
            yield from walk([node])


def mixes_rows(graph: ir.Graph) -> bool:
    """Dynamic quantization scales by a whole batch's range, so results depend on the batch."""
    return any(node.op_type.startswith("DynamicQuantize") for node in walk(graph))
