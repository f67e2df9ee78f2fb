"""The Scan by which scikit-learn's exporter computes distances to fixed vectors."""

from collections.abc import Callable, Hashable
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Array, attributes, constant, made_by, rank
from ortcore_native.kernels.ml import vectors as kernels
from ortcore_native.kernels.ml.vectors import TILE_ROWS, Term
from ortcore_native.language import DType
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.ml.scores import feature_rows

# Finishing and storing a sum costs about as much as this many features.
_SUM_COST = 16
_OTHER_SCAN = "it does not compute distances to constant vectors"


def launch_comparison(
    p: Program,
    kernel: Callable[..., None],
    x: Tensor,
    vectors: Array,
    real: DType,
    *arguments: Any,
    scratch: int = 0,
    **choices: Hashable,
) -> None:
    """Launch a kernel that is built on `kernels.compare`, and computes in `real`."""
    count, features = vectors.shape
    view = p.rows(feature_rows(p, x, features))
    rows = view.shape[0]
    p.launch(
        kernel,
        view,
        [rows, view.strides[0], features, count],
        p.weights([vectors], "vectors", real, lambda: kernels.panels(vectors, p.target, real)),
        *arguments,
        tasks=sizes.ceil_div(rows, TILE_ROWS),
        work=rows * (count * (features + _SUM_COST) // 2),
        scratch=scratch,
        **choices,  # type: ignore[arg-type]
    )


def _origin(value: ir.Value | None) -> ir.Value | None:
    while copy := made_by(value, "Identity"):
        value = copy.inputs[0]
    return value


def _sums_rows(node: ir.Node) -> bool:
    given = attributes(node)
    listed = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    axes = given.get("axes", ()) if listed is None else listed.ravel().tolist()
    return list(axes) in ([1], [-1]) and not given["keepdims"]


def _term(body: ir.Graph) -> Term | None:
    """What the body sums along the rows of its state, which it leaves alone, minus a vector."""
    if (len(body.inputs), len(body.outputs)) != (2, 2):
        return None
    total = made_by(_origin(body.outputs[1]), "ReduceSumSquare", "ReduceSum")
    if _origin(body.outputs[0]) is not body.inputs[0] or not total or not _sums_rows(total):
        return None
    last = total if total.op_type == "ReduceSumSquare" else made_by(total.inputs[0], "Abs")
    difference = last and made_by(last.inputs[0], "Sub")
    if not difference or {*map(_origin, difference.inputs)} != {*body.inputs}:
        return None
    return "square" if last is total else "magnitude"


def _obstacle(node: ir.Node) -> str | None:
    given = attributes(node)
    body, count = given.pop("body"), given.pop("num_scan_inputs")
    is_forward = not any(any(listed) for listed in given.values())
    is_plain = is_forward and count == 1 and len(node.inputs) == 2
    vectors = constant(node.inputs[-1])
    has_matrices = vectors is not None and (rank(node.inputs[0]), vectors.ndim) == (2, 2)
    return None if is_plain and has_matrices and _term(body) else _OTHER_SCAN


@lowers("Scan", since=9, types={ir.DataType.FLOAT, ir.DataType.DOUBLE}, check=_obstacle)
def scan_distances(
    p: Program, x: Tensor, vectors: Tensor, *, body: ir.Graph, **_: Any
) -> tuple[Tensor, Tensor]:
    """The result is a transposed view, which the Transpose that follows it undoes."""
    assert vectors.constant is not None
    result = p.new((x.shape[0], vectors.shape[0]), x.dtype)
    launch_comparison(p, kernels.distances, x, vectors.constant, x.dtype, result, term=_term(body))
    return x, result.transposed((1, 0))
