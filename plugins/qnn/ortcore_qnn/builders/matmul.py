"""Matrix multiplications."""

import math
import string

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_qnn.builders.table import builder
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand
from ortcore_qnn.lowering.quantization import bias_tensor


@builder("MatMul")
def matmul(net: Net, x: Operand, y: Operand) -> Operand:
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.rank > 1 else ()
    x = x if rows else net.reshape(x, (1, -1))
    y = y if columns else net.reshape(y, (-1, 1))
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if y.quant and math.prod(y.shape[:-2]) == 1:
        y = net.reshape(y, y.shape[-2:])
        x = net.reshape(x, (-1, x.shape[-1]))
        if y.is_constant:
            product = _fully_connected(net, x, y, None)
        else:
            product = net.op("MatMul", [x, y], (x.shape[0], y.shape[1]))
    else:
        x, y = (net.reshape(z, (1,) * (len(batch) + 2 - z.rank) + z.shape) for z in (x, y))
        if y.quant:  # The library crashes broadcasting quantized matrices.
            x, y = (a.broadcast(net, z, (*batch, *z.shape[-2:])) for z in (x, y))
        if len(batch) > 2:
            x, y = (_one_batch_axis(net, z, batch) for z in (x, y))
        shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        product = net.op("MatMul", [x, y], shape)
    return net.reshape(product, (*batch, *rows, *columns))


def _one_batch_axis(net: Net, x: Operand, batch: tuple[int, ...]) -> Operand:
    if math.prod(x.shape[:-2]) > 1:
        x = a.broadcast(net, x, (*batch, *x.shape[-2:]))
    return net.reshape(x, (-1, *x.shape[-2:]))


def _fully_connected(net: Net, x: Operand, w: Operand, bias: Operand | None) -> Operand:
    weights = net.tensor(w, (1, 0))
    biases = [] if bias is None else [bias_tensor(net, net.reshape(bias, [-1]), x.tensor, weights)]
    rows = net.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    y = net.op("FullyConnected", [rows, weights, *biases], (rows.shape[0], w.shape[1]))
    return net.reshape(y, (*x.shape[:-1], w.shape[1]))


@builder("Gemm", since=7)
def gemm(
    net: Net,
    x: Operand,
    w: Operand,
    c: Operand | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Operand:
    if x.dtype != FLOAT:
        raise Unsupported("QNN multiplies only matrices of floats", "type")
    if transA and x.rank > 1:
        x = x.transposed(*range(x.rank - 2), x.rank - 1, x.rank - 2)
    w = w.transposed(1, 0) if transB else w
    c = c if beta else None
    is_bias = c is not None and c.is_constant and c.shape in ((w.shape[1],), (1, w.shape[1]))
    if w.is_constant and alpha == 1 and (c is None or (is_bias and beta == 1 and not c.masked)):
        return _fully_connected(net, x, w, c)
    # Scaling first keeps the result within float16.
    y = matmul(net, x if alpha == 1 else a.multiply(net, x, alpha), w)
    return y if c is None else a.add(net, y, c if beta == 1 else a.multiply(net, c, beta))


@builder("Einsum")
def einsum(net: Net, *operands: Operand, equation: str) -> Operand:
    if not all(x.size for x in operands):
        raise Unsupported("QNN has no empty tensors", "shape")
    ranks = [x.rank for x in operands]
    terms, result = _parse(equation, ranks)
    if list(map(len, terms)) != ranks or not set(result) <= set("".join(terms)):
        raise Unsupported("its equation does not fit its operands")
    if any(len(set(term)) != len(term) for term in (*terms, result)):
        raise Unsupported("QNN takes no diagonals")
    x, labels = operands[0], terms[0]
    for position in range(1, len(operands)):
        kept = result + "".join(terms[position + 1 :])
        x, labels = _contract(net, x, labels, operands[position], terms[position], kept)
    x, labels = _sum_others(net, x, labels, result)
    return x.transposed(*map(labels.index, result))


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """One label for each axis of each term. Digits stand for the axes of an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise Unsupported("its equation does not have a term for each operand")
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    batch = string.digits[: max(counts)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, counts)]
    return terms, right.replace("...", batch)


def _sum_others(net: Net, x: Operand, labels: str, kept: str) -> tuple[Operand, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return a.reduce(net, "Sum", x, axes, keep=False), "".join(c for c in labels if c in kept)


def _contract(
    net: Net, x: Operand, left: str, y: Operand, right: str, kept: str
) -> tuple[Operand, str]:
    x, left = _sum_others(net, x, left, kept + right)
    y, right = _sum_others(net, y, right, kept + left)
    sizes = dict(zip(left, x.shape))
    if any(sizes.setdefault(label, size) != size for label, size in zip(right, y.shape)):
        raise Unsupported("QNN does not broadcast in Einsum", "shape")
    batch = "".join(c for c in left if c in right and c in kept)
    inner = "".join(c for c in left if c in right and c not in kept)
    rows, columns = ("".join(c for c in side if c not in batch + inner) for side in (left, right))

    def matrices(z: Operand, labels: str, *groups: str) -> Operand:
        z = z.transposed(*map(labels.index, "".join(groups)))
        return net.reshape(z, [math.prod(sizes[c] for c in group) for group in groups])

    product = matmul(
        net, matrices(x, left, batch, rows, inner), matrices(y, right, batch, inner, columns)
    )
    labels = batch + rows + columns
    return net.reshape(product, [sizes[label] for label in labels]), labels
