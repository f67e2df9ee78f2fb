"""One step of Adagrad, Adam or momentum, for any number of tensors."""

import math
from collections.abc import Callable, Sequence

from ortcore.plugin import Array, check_choice
from ortcore_numpy.arrays import namespace, scalar
from ortcore_numpy.table import TRAINING, register


def _update_each(
    update: Callable[..., Sequence[Array]], tensors: Sequence[Array], kinds: int, n_outputs: int
) -> tuple[Array, ...]:
    """Inputs and outputs are listed by kind: all the tensors, then all their gradients, ..."""
    count, rest = divmod(len(tensors), kinds)
    if rest or n_outputs != count * (kinds - 1):
        raise ValueError(
            f"each tensor needs {kinds} inputs and {kinds - 1} outputs, "
            f"but there are {len(tensors)} and {n_outputs} in all"
        )
    updated = [update(*tensors[i::count]) for i in range(count)]
    return tuple(tensor for kind in zip(*updated) for tensor in kind)


@register("Adagrad", domain=TRAINING)
def adagrad(
    r: Array,
    t: Array,
    *tensors: Array,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
    n_outputs: int,
) -> tuple[Array, ...]:
    rate = scalar(r, "R") / (1 + scalar(t, "T") * decay_factor)

    def update(x: Array, g: Array, h: Array) -> tuple[Array, Array]:
        g = norm_coefficient * x + g
        h = h + g * g
        return x - rate * g / (namespace(x).sqrt(h) + epsilon), h

    return _update_each(update, tensors, 3, n_outputs)


@register("Adam", domain=TRAINING)
def adam(
    r: Array,
    t: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
    n_outputs: int,
) -> tuple[Array, ...]:
    rate, steps = scalar(r, "R"), scalar(t, "T")
    if steps > 0:
        rate *= math.sqrt(1 - beta**steps) / (1 - alpha**steps)

    def update(x: Array, g: Array, v: Array, h: Array) -> tuple[Array, Array, Array]:
        g = norm_coefficient * x + g
        v = alpha * v + (1 - alpha) * g
        h = beta * h + (1 - beta) * g * g
        x = x - rate * v / (namespace(x).sqrt(h) + epsilon)
        return (1 - norm_coefficient_post) * x, v, h

    return _update_each(update, tensors, 4, n_outputs)


@register("Momentum", domain=TRAINING)
def momentum(
    r: Array,
    t: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
    n_outputs: int,
) -> tuple[Array, ...]:
    check_choice("mode", mode, "standard", "nesterov")
    rate, share = scalar(r, "R"), beta if scalar(t, "T") > 0 else 1

    def update(x: Array, g: Array, v: Array) -> tuple[Array, Array]:
        g = norm_coefficient * x + g
        v = alpha * v + share * g
        return x - rate * (g + alpha * v if mode == "nesterov" else v), v

    return _update_each(update, tensors, 3, n_outputs)
