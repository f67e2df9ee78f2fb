"""Mismatched shapes and bad attributes: every provider must raise an error that names the node."""

import numpy as np

from tests.differential.registry import generates


def _data(draw, *shape, position=0):
    return draw.tensor(shape, draw.dtype(position), special=False)


@generates("Add", "Mul", "Sub", "Div", "Max", "Less", "Equal", "And", "Pow", "PRelu", rare=True)
def shapes_that_do_not_broadcast(draw):
    a = _data(draw, draw.integer(1, 3), 3)
    return draw.node(a, np.ones(draw.choice([(2,), (4,), (1, 6)]), a.dtype), invalid=True)


@generates("Where", rare=True)
def condition_that_does_not_broadcast(draw):
    x = _data(draw, 2, 3, position=1)
    return draw.node(np.ones((2, 2), bool), x, x, invalid=True)


@generates("Concat", rare=True)
def unequal_sides(draw):
    x = _data(draw, 2, 3)
    return draw.node(x, draw.tensor((2, draw.choice([1, 4])), x.dtype), axis=0, invalid=True)


@generates("Reshape", rare=True)
def wrong_element_count(draw):
    shape = draw.choice([[4], [4, -1], [-1, -1], [2, 2, 2], [3, -2], [2, 3, 0]])
    return draw.node(_data(draw, 2, 3), shape=shape, invalid=True)


@generates("Expand", rare=True)
def shrinking(draw):
    return draw.node(_data(draw, 2, 3), shape=draw.choice([[2], [4, 3], [-2, 3]]), invalid=True)


@generates("ArgMax", "Flatten", "Unique", rare=True)
def axis_out_of_range(draw):
    return draw.node(_data(draw, 2, 3), axis=draw.choice([3, -3]), invalid=True)


@generates("ReduceMax", "ReduceMean", "ReduceSum", "Squeeze", "Unsqueeze", rare=True)
def axes_out_of_range(draw):
    return draw.node(_data(draw, 1, 3), axes=[draw.choice([3, -4])], invalid=True)


@generates("Squeeze", rare=True)
def squeezing_a_long_axis(draw):
    return draw.node(_data(draw, 1, 3), axes=[1], invalid=True)


@generates("Transpose", rare=True)
def no_permutation(draw):
    return draw.node(_data(draw, 2, 2), perm=draw.choice([[0, 0], [0, 2], [0, 1, 2]]), invalid=True)


@generates("Split", rare=True)
def sizes_that_do_not_add_up(draw):
    return draw.node(_data(draw, 5), split=draw.choice([[2, 2], [3, 3]]), outputs=2, invalid=True)


@generates("Tile", rare=True)
def bad_repeats(draw):
    return draw.node(_data(draw, 2, 3), repeats=draw.choice([[2], [1, -1]]), invalid=True)


@generates("TopK", rare=True)
def too_many(draw):
    return draw.node(_data(draw, 2, 3), k=4, K=[4], outputs=2, invalid=True)


@generates("Pad", rare=True)
def bad_padding(draw):
    pads, mode = draw.choice([([1, 1, 1, 1], "mirror"), ([1, 1, 1], None), ([-2, 0, -1, 0], None)])
    return draw.node(_data(draw, 2, 3), pads=pads, mode=mode, invalid=True)


@generates("Range", rare=True)
def no_step(draw):
    return draw.node(*np.array([0, 5, 0], draw.dtype()), invalid=True)


@generates("DepthToSpace", "SpaceToDepth", rare=True)
def incomplete_blocks(draw):
    return draw.node(_data(draw, 1, 6, 3, 3), blocksize=draw.choice([2, 0]), invalid=True)


@generates("Gelu", rare=True)
def unknown_approximation(draw):
    return draw.node(_data(draw, 3), approximate="fast", invalid=True)
