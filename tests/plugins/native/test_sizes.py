"""Symbolic sizes against Python's integers, through the assembler and the driver."""

import operator
import random

import numpy as np
import pytest

from ortcore.plugin import Declined, RunContext
from ortcore_native import target
from ortcore_native.language import I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.tensors import Known
from ortcore_native.pipeline import executable_of

OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.sub, operator.mul)],
    (lambda a, b: a // b if b != 0 else 0, lambda a, b: a // b if b else 0),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.less, operator.lt),
    (sizes.equal, operator.eq),
    (lambda a, b: sizes.select(sizes.less(a, 2), b, a), lambda a, b: b if a < 2 else a),
    (lambda a, b: sizes.ceil_div(a, 4), lambda a, b: -(-a // 4)),
]


def program():
    """With four variables: an input's two sizes, and its neighbour's two elements."""
    p = Program(target.host())
    shaped, numbers = p.input(I64, [None, None]), p.input(I64, [2])
    return p, [*shaped.shape, *p.integers(numbers)]


def evaluator(p, expressions):
    p.output(0, Known.of(expressions, I64))
    executable = executable_of(p, (["shaped", "numbers"], ["y"]))
    return lambda v: executable([np.empty(v[:2], I64), np.array(v[2:])], RunContext())[0].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions_have_their_value(seed):
    rng = random.Random(seed)
    p, symbolic = program()
    symbolic += [0, 1, -1, 3, 8]
    recipe = []
    for _ in range(30):
        (function, plain), *operands = (
            rng.choice(OPERATIONS),
            *rng.choices(range(len(symbolic)), k=2),
        )
        recipe.append((plain, operands))
        symbolic.append(function(*(symbolic[n] for n in operands)))
    evaluate = evaluator(p, symbolic)
    for _ in range(30):
        values = [*rng.choices(range(4), k=2), *rng.choices(range(-5, 6), k=2), 0, 1, -1, 3, 8]
        for plain, operands in recipe:
            values.append(int(plain(*(values[n] for n in operands))))
        assert evaluate(values[:4]) == values


def test_an_overflow_declines_the_call():
    p, (_, _, a, b) = program()
    evaluate = evaluator(p, [a * b])
    assert evaluate([0, 0, 2**31, -(2**32)]) == [-(2**63)]
    with pytest.raises(Declined, match="overflows"):
        evaluate([0, 0, 2**31, 2**32])


def test_what_shape_arithmetic_needs_is_proved():
    _, (batch, length, past, _) = program()
    assert sizes.quotient(batch * (past + length) * 192, 64 * (length + past)) == 3 * batch
    assert sizes.quotient(batch * 3, length) is None
    assert sizes.maximum((past + length) - past, 0) == length
    assert sizes.equal(batch, -1) == 0
    both = sizes.broadcast(batch, length)
    assert sizes.broadcast(length, both) == both
