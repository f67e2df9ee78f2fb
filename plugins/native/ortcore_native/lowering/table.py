"""The lowerings, by operator. `operators/` fills this."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from ortcore.plugin import KernelRegistry

_T = ir.DataType
FLOAT32 = frozenset({_T.FLOAT})
FLOATS = FLOAT32 | {_T.DOUBLE, _T.FLOAT16, _T.BFLOAT16}
SIGNED = frozenset({_T.INT8, _T.INT16, _T.INT32, _T.INT64})
INTEGERS = SIGNED | {_T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64}
NUMBERS = FLOATS | INTEGERS
ANY = NUMBERS | {_T.BOOL}
# Only constants may have these, and only for an operator whose first input lists them.
NIBBLES = frozenset({_T.INT4, _T.UINT4})
# For operators that only move elements. They get strings as int64 codes.
MOVABLE = ANY | {_T.STRING}

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
# Of the nodes that rewrites put in place of several. No model can name it.
FUSED = "ortcore.native"

registry = KernelRegistry(newest={"": 29, MICROSOFT: 1, ML: 5, FUSED: 1})
# Decorates `function(p, *inputs, **attributes)`, which returns a tensor or a tuple of them.
lowers = registry.register

# The standard operators whose result is `p.map` of their inputs.
ELEMENTWISE: set[str] = set()

# The operators that may read or write strings. Any other would take their codes for numbers.
TAKES_STRINGS = {
    *("Identity", "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Concat", "Gather", "ArrayFeatureExtractor", "TfIdfVectorizer", "LabelEncoder"),
    *("CategoryMapper", "OneHotEncoder", "LinearClassifier", "SVMClassifier"),
    *("TreeEnsembleClassifier", "MurmurHash3"),
}

# For operators that continue a cache: the positions of its input and its output, and its axis.
Caches: TypeAlias = Callable[[ir.Node], list[tuple[int, int, int]]]
CACHES: dict[tuple[str, str], Caches] = {}
