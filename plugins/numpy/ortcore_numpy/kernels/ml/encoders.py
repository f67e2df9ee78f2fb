"""Operators that translate categories."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.kernels.ml.scores import strings_or_integers
from ortcore_numpy.lookup import Lookup
from ortcore_numpy.table import ML, register

_LIST_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32, "tensor": None}
_DEFAULT_BY_KIND = {"O": "default_string", "i": "default_int64", "f": "default_float"}


def _translation(keys: Array, values: Array, default: Any) -> Callable[[Array], Array]:
    if keys.shape != values.shape or keys.ndim != 1:
        raise ValueError(f"there are {keys.size} keys but {values.size} values")
    find = Lookup(keys)
    # A key that is not found has position -1, which is the default's.
    choices = np.append(values, np.array(default, values.dtype))
    return lambda x: choices.take(find(x))


@register("CategoryMapper", domain=ML, factory=True)
def category_mapper(
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int,
    default_string: str,
) -> Callable[[Array], Array]:
    numbers, names = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    to_number = _translation(names, numbers, default_int64)
    to_name = _translation(numbers, names, default_string)
    return lambda x: to_number(x) if x.dtype.hasobject else to_name(x)


@register("LabelEncoder", domain=ML, until=1, factory=True)
def label_encoder_by_position(
    *, classes_strings: Sequence[str] = (), default_int64: int, default_string: str
) -> Callable[[Array], Array]:
    return category_mapper(
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


def _only_list(prefix: str, attributes: Mapping[str, Any]) -> Array:
    lists = [
        np.asarray(attributes[f"{prefix}_{suffix}"], dtype)
        for suffix, dtype in _LIST_TYPES.items()
        if f"{prefix}_{suffix}" in attributes
    ]
    if len(lists) != 1:
        raise ValueError(f"exactly one of the {prefix}_* attributes must be set")
    return lists[0]


@register("LabelEncoder", domain=ML, since=2, factory=True)
def label_encoder(**attributes: Any) -> Callable[[Array], Array]:
    keys, values = _only_list("keys", attributes), _only_list("values", attributes)
    default = attributes.get("default_tensor", attributes[_DEFAULT_BY_KIND[values.dtype.kind]])
    if np.size(default) != 1:
        raise ValueError(f"default_tensor must have one element, not {np.size(default)}")
    return _translation(keys, values, default)


@register("OneHotEncoder", domain=ML, factory=True)
def one_hot_encoder(
    *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int
) -> Callable[[Array], Array]:
    categories = strings_or_integers("categories", cats_strings, cats_int64s)
    find = Lookup(categories)

    def encode(x: Array) -> Array:
        positions = find(x if x.dtype.hasobject else x.astype(np.int64))
        if x.dtype.kind == "f":  # What NaN and huge values cast to depends on the processor.
            positions = np.where(np.abs(x) < 2.0**63, positions, -1)
        if not zeros and (positions < 0).any():
            raise ValueError(f"{x[positions < 0].tolist()[0]!r} is not one of the categories")
        return (positions[..., None] == np.arange(len(categories))).astype(np.float32)

    return encode
