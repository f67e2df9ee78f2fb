"""Matrix products, of floats and of quantized integers."""

import numpy as np

from tests.differential.case import ORT, REFERENCE
from tests.differential.draw import is_float
from tests.differential.registry import generates

EIGHT_BIT = [np.dtype(np.uint8), np.dtype(np.int8)]


def finite(draw, shape, dtype, scale=1.0):
    return draw.tensor(shape, dtype, special=False, scale=scale if is_float(dtype) else 3.0)


def codes(draw, shape, dtype):
    """Integers from the whole range of the type."""
    info = np.iinfo(dtype)
    return np.asarray(draw.random.integers(info.min, info.max, shape, endpoint=True), dtype)


def scales(draw, shape, around, dtype=np.float32):
    """Powers of two, so that no two implementations round a product of them differently."""
    return np.asarray(around * 2.0 ** draw.random.integers(-1, 2, shape), dtype)


def _matmul_shapes(draw, vectors=True):
    batch, inner = draw.shape(0, 2), draw.size()
    a = (*draw.broadcastable(batch), draw.size(), inner)
    b = (*draw.broadcastable(batch), inner, draw.size())
    return [(inner,) if vectors and draw.chance(0.15) else shape for shape in (a, b)]


@generates("MatMul")
def matmul(draw):
    (a, b), dtype = _matmul_shapes(draw), draw.dtype()
    invalid = draw.chance(0.05)
    a = (*a[:-1], a[-1] + invalid)
    case = draw.node(draw.tensor(a, dtype), draw.tensor(b, dtype), slack=10, invalid=invalid)
    return case.distrust(REFERENCE, "takes zero times infinity for zero", a[-1] == 1)


@generates("Gemm")
def gemm(draw):
    dtype, trans_a, trans_b = draw.dtype(), draw.flag(), draw.flag()
    m, k, n = draw.size(), draw.size(), draw.size()
    batch = draw.shape(0, 2) if draw.version >= 29 else ()
    invalid = draw.chance(0.05)
    c = finite(draw, (m, n + 2) if invalid else draw.broadcastable((*batch, m, n)), dtype)
    factors = [None, 2.0, -1.0, 0.0] + [0.5] * is_float(dtype)
    return draw.node(
        finite(draw, (*batch, k, m) if trans_a else (*batch, m, k), dtype),
        finite(draw, (n, k) if trans_b else (k, n), dtype),
        c if invalid or draw.version < 11 else draw.maybe(c),
        alpha=draw.choice([f for f in factors if f != -1 or dtype.kind != "u"]),
        beta=None if invalid else draw.choice([f for f in factors if f != -1 or dtype.kind != "u"]),
        transA=trans_a,
        transB=trans_b,
        slack=4,
        invalid=invalid,
    )


@generates("GroupedMatMul")
def grouped_matmul(draw):
    dtype, transposed = draw.dtype(), draw.flag()
    m, k, n, groups = draw.size(), draw.size(), draw.size(), draw.size(empty=False)
    chosen = draw.random.integers(0, groups, (m, draw.size())).astype(draw.dtype(2))
    invalid = bool(chosen.size) and draw.chance(0.1)
    if invalid:
        chosen[-1, -1] = draw.choice([-1, groups])
    return draw.node(
        finite(draw, (m, k), dtype),
        finite(draw, (groups, n, k) if transposed else (groups, k, n), dtype),
        chosen,
        draw.maybe(finite(draw, (groups, n), dtype)),
        transB=transposed,
        slack=4,
        invalid=invalid,
    )


@generates("Einsum")
def einsum(draw):
    sizes = {letter: draw.size(most=3) for letter in "abcZ"}
    batch = draw.shape(0, 2, empty=False) if draw.chance(0.3) else None
    terms = [draw.random.choice(list(sizes), draw.integer(1, 3)) for _ in range(draw.integer(1, 3))]
    dots, dtype = "" if batch is None else "...", draw.dtype()
    equation = draw.choice([",", " , "]).join(dots + "".join(term) for term in terms)
    if draw.chance(0.7):
        used = draw.random.permutation(sorted({letter for term in terms for letter in term}))
        equation += "->" + dots + "".join(used[: draw.integer(0, len(used))])
    operands = [finite(draw, (*(batch or ()), *map(sizes.get, term)), dtype) for term in terms]
    return draw.node(*operands, equation=equation, slack=10)


@generates("Det")
def det(draw):
    size, invalid = draw.size(empty=False, most=4), draw.chance(0.05)
    x = finite(draw, (*draw.shape(0, 2), size, size + invalid), draw.dtype())
    return draw.node(x, slack=10, invalid=invalid)


def _column_shape(draw, b):
    return () if len(b) < 2 or draw.chance() else (*b[:-2], 1, b[-1]) if b[2:] else b[-1:]


@generates("MatMulInteger")
def matmul_integer(draw):
    a, b = _matmul_shapes(draw)
    if len(b) == 2 and draw.chance(0.2):  # Sums that float32 cannot hold.
        a, b = (*a[:-1], 3000), (3000, b[1])
    left, right = draw.dtype(0), draw.dtype(1)
    rows = (*a[:-1], 1) if len(a) > 1 and draw.chance(0.2) else ()
    case = draw.node(
        codes(draw, a, left),
        codes(draw, b, right),
        draw.maybe(codes(draw, rows, left)),
        draw.maybe(codes(draw, _column_shape(draw, b), right)),
    )
    return case.distrust(ORT, "leaves an empty sum uninitialised", not a[-1])


@generates("QLinearMatMul")
def qlinear_matmul(draw):
    a, b = _matmul_shapes(draw)
    left, right, real = draw.choice(EIGHT_BIT), draw.choice(EIGHT_BIT), draw.dtype(1)
    columns, zero = _column_shape(draw, b), codes(draw, (), left)
    case = draw.node(
        *(codes(draw, a, left), scales(draw, (), 1 / 16, real), codes(draw, (), left)),
        *(codes(draw, b, right), scales(draw, columns, 1 / 16, real), codes(draw, columns, right)),
        *(scales(draw, (), 1, real), zero),
    )
    case.distrust(ORT, "leaves an empty sum uninitialised", not a[-1])
    case.distrust(
        REFERENCE,
        "broadcasts scales over the axis that a vector drops",
        len(a) == 1 and len(columns) > 1,
    )
    return case.distrust(REFERENCE, "rounds after adding the zero point", zero % 2)
