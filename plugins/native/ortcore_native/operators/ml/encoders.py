"""Operators that translate categories."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, element_type
from ortcore_native.kernels.ml import hashing, lookup
from ortcore_native.kernels.ml.murmur import murmur_hash
from ortcore_native.language import F32, I32, I64, U32, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.strings import checked_strings, string_bytes
from ortcore_native.lowering.table import MICROSOFT, ML, MOVABLE, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.ml.scores import strings_or_integers, table

_LIST_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32, "tensor": None}
_DEFAULT_BY_KIND = {"O": "default_string", "i": "default_int64", "f": "default_float"}
_LOOKUP_WORK = 50
_LOWEST = np.iinfo(np.int64).min


def reads_strings(node: ir.Node) -> bool:
    return element_type(node.inputs[0]).hasobject


def key_table(p: Program, keys: Array) -> list[View]:
    if keys.dtype.hasobject:
        return [table(p, part) for part in hashing.string_table(checked_strings(keys))]
    return [table(p, hashing.number_table(keys))]


def translated(
    p: Program,
    node: ir.Node,
    x: Tensor,
    keys: Array,
    values: Array,
    default: Any,
    *,
    must_find: bool = False,
) -> Tensor:
    """The value for each element of `x`, which stands for the node's input."""
    if keys.shape != values.shape or keys.ndim != 1:
        raise ValueError(f"there are {keys.size} keys but {values.size} values")
    if keys.dtype.kind != ("O" if reads_strings(node) else x.dtype.kind):
        raise Unsupported("its keys are not of its input's type", "type")
    choices = table(p, np.append(np.array(default, values.dtype), values))
    result = p.new(x.shape, choices.dtype)
    p.launch(
        lookup.translate,
        p.packed(x),
        x.size,
        string_bytes(p) if keys.dtype.hasobject else None,
        key_table(p, keys),
        choices,
        result,
        tasks=sizes.ceil_div(x.size, lookup.TASK_ITEMS),
        work=x.size * _LOOKUP_WORK,
        fault="a value is not one of the categories",
        must_find=must_find,
    )
    return result


def _of_declared_type(node: ir.Node, values: Array) -> Array:
    if values.dtype != element_type(node.outputs[0]):
        raise Unsupported("its values are not of its output's type", "type")
    return values


@lowers("CategoryMapper", domain=ML, types=MOVABLE)
def category_mapper(
    p: Program,
    x: Tensor,
    *,
    node: ir.Node,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int,
    default_string: str,
) -> Tensor:
    numbers, names = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if reads_strings(node):
        return translated(p, node, x, names, _of_declared_type(node, numbers), default_int64)
    return translated(p, node, x, numbers, _of_declared_type(node, names), default_string)


@lowers("LabelEncoder", domain=ML, until=1, types=MOVABLE)
def label_encoder_by_position(
    p: Program,
    x: Tensor,
    *,
    node: ir.Node,
    classes_strings: Sequence[str] = (),
    default_int64: int,
    default_string: str,
) -> Tensor:
    return category_mapper(
        p,
        x,
        node=node,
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
    if len(lists) != 1 or lists[0].dtype.kind not in _DEFAULT_BY_KIND:
        raise ValueError(f"exactly one of the {prefix}_* attributes must hold numbers or strings")
    return lists[0]


@lowers("LabelEncoder", domain=ML, since=2, types=MOVABLE)
def label_encoder(p: Program, x: Tensor, *, node: ir.Node, **attributes: Any) -> Tensor:
    keys, values = _only_list("keys", attributes), _only_list("values", attributes)
    default = attributes.get("default_tensor", attributes[_DEFAULT_BY_KIND[values.dtype.kind]])
    if np.size(default) != 1:
        raise ValueError(f"default_tensor must have one element, not {np.size(default)}")
    return translated(p, node, x, keys, _of_declared_type(node, values), default)


def _as_category(x: Value) -> Value:
    """NaN and huge numbers become the lowest integer."""
    return x.to(I64)


def _indicator(x: Value, category: Value) -> Value:
    return where(x == category, Value.constant(x.code, 1, F32), 0)


@lowers("OneHotEncoder", domain=ML, types=MOVABLE)
def one_hot_encoder(
    p: Program,
    x: Tensor,
    *,
    node: ir.Node,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int,
) -> Tensor:
    categories = strings_or_integers("categories", cats_strings, cats_int64s)
    if x.dtype.kind == "f" and _LOWEST in cats_int64s:
        raise Unsupported("a category is the lowest int64, which a float can match by accident")
    x = x if x.dtype == I64 else p.map(_as_category, x, dtype=I64)
    if not zeros or reads_strings(node) or len(set(cats_int64s)) < len(categories):
        positions = np.arange(len(categories), dtype=I32)
        x, categories = (
            translated(p, node, x, categories, positions, -1, must_find=not zeros),
            positions,
        )
    return p.map(_indicator, p.reshape(x, (*x.shape, 1)), Constant.of(categories), dtype=F32)


@lowers("MurmurHash3", domain=MICROSOFT, types=MOVABLE)
def murmur_hash_3(
    p: Program, x: Tensor, *, node: ir.Node, seed: int = 0, positive: int = 1
) -> Tensor:
    if x.dtype.itemsize < 4:
        raise Unsupported(f"it does not hash {x.dtype}", "type")
    result = p.new(x.shape, U32 if positive == 1 else I32)
    p.launch(
        murmur_hash,
        *(p.packed(x), x.size, string_bytes(p) if reads_strings(node) else None, seed, result),
        tasks=sizes.ceil_div(x.size, lookup.TASK_ITEMS),
        work=x.size * _LOOKUP_WORK,
    )
    return result
