"""Types and shapes of ai.onnx.ml operators, where the onnx package gives none or wrong ones."""

import functools
import math

import onnx_ir as ir

from ortcore.plugin import TensorInfo, static_shape, tensor_dtype
from ortcore_numpy.definitions.operands import Dim, integer, integers, shape_of, total
from ortcore_numpy.table import ML, defines

_FLOAT, _INT64, _STRING = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.STRING

_corrects = functools.partial(defines, domain=ML, overrides_standard=True)


def _length(node: ir.Node, name: str) -> int:
    return len(node.attributes[name].value) if name in node.attributes else 0


def _rows(node: ir.Node) -> Dim:
    shape = shape_of(node, 0)
    return None if not shape else 1 if len(shape) == 1 else shape[0]


@_corrects("Scaler", "Normalizer", "Imputer")
def same_shape(node: ir.Node) -> list[TensorInfo]:
    dtype = tensor_dtype(node.inputs[0]) if node.op_type == "Imputer" else _FLOAT
    return [(dtype, shape_of(node, 0))]


@_corrects("CategoryMapper")
def category_mapper(node: ir.Node) -> list[TensorInfo]:
    dtype = tensor_dtype(node.inputs[0])
    return [(dtype and (_INT64 if dtype == _STRING else _STRING), shape_of(node, 0))]


@_corrects("LabelEncoder")
def label_encoder(node: ir.Node) -> list[TensorInfo]:
    if node.version == 1:
        return category_mapper(node)
    lists = {"values_strings": _STRING, "values_int64s": _INT64, "values_floats": _FLOAT}
    dtype = next((dtype for name, dtype in lists.items() if name in node.attributes), None)
    tensor = node.attributes.get_tensor("values_tensor")
    return [(dtype if tensor is None else tensor.dtype, shape_of(node, 0))]


@_corrects("ArrayFeatureExtractor")
def array_feature_extractor(node: ir.Node) -> list[TensorInfo]:
    shape, indices = shape_of(node, 0), static_shape(node.inputs[1])
    count = None if indices is None else math.prod(indices)
    return [(tensor_dtype(node.inputs[0]), (*(shape[:-1] or (1,)), count) if shape else None)]


@_corrects("FeatureVectorizer")
def feature_vectorizer(node: ir.Node) -> list[TensorInfo]:
    widths = integers(node, "inputdimensions")
    return [(_FLOAT, (_rows(node), total(*widths) if widths and min(widths) >= 0 else None))]


@_corrects("CastMap")
def cast_map(node: ir.Node) -> list[TensorInfo]:
    types = {"TO_FLOAT": _FLOAT, "TO_INT64": _INT64, "TO_STRING": _STRING}
    return [(types.get(node.attributes.get_string("cast_to", "TO_FLOAT")), (1, None))]


@_corrects("DictVectorizer")
def dict_vectorizer(node: ir.Node) -> list[TensorInfo]:
    values = getattr(node.inputs[0] and node.inputs[0].type, "elem_type", None)
    words = _length(node, "string_vocabulary") or _length(node, "int64_vocabulary")
    return [(values and values.dtype, (1, words))]


@_corrects("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor", "TreeEnsemble")
def regressor(node: ir.Node) -> list[TensorInfo]:
    is_trees = node.op_type.startswith("Tree")
    targets = integer(node, "n_targets") if is_trees else integer(node, "targets", 1)
    dtype = tensor_dtype(node.inputs[0]) if node.op_type == "TreeEnsemble" else _FLOAT
    return [(dtype, (_rows(node), targets if targets > 0 else None))]


@_corrects("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
def classifier(node: ir.Node) -> list[TensorInfo]:
    names = _length(node, "classlabels_strings")
    scores = names or _length(node, "classlabels_ints") or _length(node, "classlabels_int64s")
    if sum(integers(node, "vectors_per_class")) and not _length(node, "prob_a") and scores != 2:
        scores = scores * (scores - 1) // 2  # One for each pair of classes.
    return [(_STRING if names else _INT64, (_rows(node),)), (_FLOAT, (_rows(node), scores))]
