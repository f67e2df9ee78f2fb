"""Scores as a lazy formula of the queries' products with the keys.

Attention's kernels evaluate that formula a block at a time. Any other reader gets all the scores.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ortcore_native.functions import tanh
from ortcore_native.kernels.elementwise import Expression
from ortcore_native.language import F32, F64, I64, Value, computed_in, maximum, sqrt
from ortcore_native.lowering.formulas import Formula, Tiled, expression_of
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.tensors import Known, Tensor, View
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.attention.heads import broadcast_to, check_floats
from ortcore_native.operators.matmul import batched


@dataclass(eq=False)
class Products(Tiled):
    """`queries` times `columns`, which are the keys transposed. It may have been regrouped."""

    queries: Tensor
    columns: Tensor


def products(p: Program, queries: Tensor, columns: Tensor) -> Products:
    p.same(queries.shape[-1], columns.shape[-2], "its operands' inner sizes differ")
    batch = p.broadcast(queries.shape[:-2], columns.shape[:-2])

    def launch(epilogue: Call) -> None:
        whole = batched(p, queries, columns)
        assert isinstance(whole, Tiled)
        whole.launch(epilogue)

    shape = (*batch, queries.shape[-2], columns.shape[-1])
    return Products(computed_in(queries.dtype), shape, p.node, launch, queries, columns)


def repeated(p: Program, x: View, heads: Dim) -> Tensor:
    """Each head of `x` several times over, to make `heads`."""
    (batch, own, *rest), strides = x.shape, x.strides
    wide = x.restrided((batch, own, heads // own, *rest), (*strides[:2], 0, *strides[2:]))
    return p.reshape(wide, (batch, heads, *rest))


def scaled_products(p: Program, q: View, k: View, scale: float | None) -> Tensor:
    """The usual scale is one over the root of the heads' size."""
    _, heads, _, size = q.shape
    raw = products(p, q, repeated(p, k.transposed((0, 1, 3, 2)), heads))
    if scale is not None:
        return p.map(multiply, raw, scale)
    if isinstance(size, Size):
        from_size = p.map(_usual_scale, Known.of(size, I64), dtype=F32)
        return p.map(multiply, raw, from_size)
    return p.map(multiply, raw, 1 / math.sqrt(max(size, 1)))


def _usual_scale(size: Value) -> Value:
    return (1 / sqrt(maximum(size, 1).to(F64))).to(F32)


def _capped(x: Value, cap: Value) -> Value:
    return cap * tanh(x / cap)


def capped(p: Program, scores: Tensor, softcap: float) -> Tensor:
    return p.map(_capped, scores, softcap) if softcap else scores


def biased(p: Program, scores: Tensor, name: str, bias: Tensor | None) -> Tensor:
    if bias is None:
        return scores
    check_floats(bias)
    return p.map(add, scores, broadcast_to(p, name, bias, scores.shape))


class Scoring(NamedTuple):
    """An expression whose inputs are `products` and then `operands`."""

    products: Products
    expression: Expression
    operands: list[Tensor]


def scoring_of(scores: Tensor) -> Scoring | None:
    """How `scores` follow from products that have not been computed yet, if they do."""
    roots: list[Products] = []
    steps: list[Formula] = []
    known: dict[Tensor, bool] = {}

    def follows(x: Tensor) -> bool:
        if x not in known:
            known[x] = False
            if isinstance(x, Products) and x.stored is None and not roots:
                roots.append(x)
                known[x] = True
            elif isinstance(x, Formula) and x.stored is None and sum(map(follows, x.operands)):
                steps.append(x)
                known[x] = True
        return known[x]

    if not follows(scores) or any(step.fault for step in steps):
        return None
    operands = list({x: None for step in steps for x in step.operands if not known[x]})
    return Scoring(roots[0], expression_of([roots[0], *operands], steps), operands)
