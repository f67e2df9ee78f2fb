"""Operators between maps and tensors. A map is a dict of Python scalars."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, check_choice, numpy_dtype, tensor_dtype
from ortcore_numpy.kernels.ml.scores import feature_rows, strings_or_integers
from ortcore_numpy.table import ML, register


@register("ZipMap", domain=ML, factory=True)
def zip_map(
    *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Callable[[Array], list[dict[Any, float]]]:
    keys = strings_or_integers("class labels", classlabels_strings, classlabels_int64s).tolist()
    return lambda x: [dict(zip(keys, row)) for row in feature_rows(x, len(keys)).tolist()]


@register("DictVectorizer", domain=ML, factory=True)
def dict_vectorizer(
    *, node: ir.Node, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Callable[[Mapping[Any, Any]], Array]:
    """The result is one row. Keys outside the vocabulary are ignored."""
    words = strings_or_integers("the vocabulary", string_vocabulary, int64_vocabulary).tolist()
    dtype = numpy_dtype(tensor_dtype(node.outputs[0]) or ir.DataType.FLOAT)
    absent = "" if dtype.hasobject else 0
    return lambda x: np.array([[x.get(word, absent) for word in words]], dtype)


def _as_text(value: str | float) -> str:
    return value if isinstance(value, str) else f"{np.float32(value):f}"


def _as_integer(value: str | float) -> int:
    try:
        return int(value)
    except ValueError:
        return int(float(value))


# The conversion, the element type, and what fills the gaps of a sparse map.
_CASTS: Mapping[str, tuple[Callable[[Any], Any], type, Any]] = {
    "TO_FLOAT": (float, np.float32, 0.0),
    "TO_INT64": (_as_integer, np.int64, 0),
    "TO_STRING": (_as_text, object, "0.f"),
}


@register("CastMap", domain=ML)
def cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    """The result is one row."""
    check_choice("cast_to", cast_to, *_CASTS)
    check_choice("map_form", map_form, "DENSE", "SPARSE")
    convert, dtype, gap = _CASTS[cast_to]
    keys: Sequence[int] = sorted(x)
    if map_form == "SPARSE":
        if outside := [key for key in keys if not 0 <= key < max_map]:
            raise IndexError(f"key {outside[0]} is out of range for max_map {max_map}")
        keys = range(max_map)
    return np.array([[convert(x[key]) if key in x else gap for key in keys]], dtype)
