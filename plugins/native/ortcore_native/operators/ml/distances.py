"""Distances to fixed vectors, which scikit-learn's exporter writes as a Scan or as CDist."""

from collections.abc import Callable, Hashable
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, attributes, constant, made_by, rank
from ortcore_native.kernels.ml import vectors as kernels
from ortcore_native.kernels.ml.vectors import TILE_ROWS, Term
from ortcore_native.language import DType, sqrt
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Turned
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import MICROSOFT, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.ml.scores import feature_rows

# Finishing and storing a sum costs about as much as this many features.
_SUM_COST = 16
_TYPES = {ir.DataType.FLOAT, ir.DataType.DOUBLE}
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


def _distances(p: Program, x: Tensor, vectors: Array, term: Term | None) -> Tensor:
    rows = p.rows(feature_rows(p, x, vectors.shape[1]))

    def launch(epilogue: Call) -> None:
        scratch = TILE_ROWS * len(vectors) * x.dtype.itemsize
        launch_comparison(
            p, kernels.distances, rows, vectors, x.dtype, epilogue, scratch=scratch, term=term
        )

    return p.tiled((x.shape[0], len(vectors)), x.dtype, launch)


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


@lowers("Scan", since=9, types=_TYPES, check=_obstacle)
def scan_distances(
    p: Program, x: Tensor, vectors: Tensor, *, body: ir.Graph, **_: Any
) -> tuple[Tensor, Tensor]:
    assert vectors.constant is not None
    result = _distances(p, x, vectors.constant, _term(body))
    return x, Turned(x.dtype, result.shape[::-1], p.node, result)


@lowers("CDist", domain=MICROSOFT, types=_TYPES)
def cdist(p: Program, x: Tensor, vectors: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    if (x.rank, vectors.rank) != (2, 2) or vectors.constant is None:
        raise Unsupported("it does not compare a matrix with a constant one", "shape")
    squares = _distances(p, x, vectors.constant, "square")
    return p.map(sqrt, squares) if metric == "euclidean" else squares
