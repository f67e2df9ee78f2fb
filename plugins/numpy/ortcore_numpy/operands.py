"""Checks that an operand fits the others, where broadcasting would hide that it does not."""

from collections.abc import Sequence

from ortcore.plugin import Array, broadcasts_to


def check_shape(name: str, array: Array, *sizes: int | str) -> None:
    """A size given as text may be anything; the text names it in the message."""
    if array.ndim != len(sizes) or any(
        size != found for size, found in zip(sizes, array.shape) if not isinstance(size, str)
    ):
        wanted = ", ".join(map(str, sizes))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(array.shape)}")


def check_broadcasts(name: str, array: Array, shape: Sequence[int]) -> None:
    """`array` must broadcast to `shape` without enlarging it."""
    if not broadcasts_to(array.shape, shape):
        raise ValueError(f"{name} has shape {list(array.shape)}, which does not fit {list(shape)}")


def fused_matmul_order(rank: int, trans: int, trans_batch: int) -> list[int]:
    """How FusedMatMul transposes an operand. A vector has no transpose."""
    order = list(range(rank))
    if trans_batch:
        if rank < 3:
            raise ValueError("transBatchA and transBatchB need operands of rank 3 or more")
        order.insert(-1, order.pop(0))
    return order[:-2] + order[-2:][::-1] if trans else order


def check_in_range(name: str, indices: Array, count: int) -> None:
    """Indices that may not count from the end."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= index < count:
            raise IndexError(f"{name} holds {index}, which is out of range [0, {count - 1}]")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")
