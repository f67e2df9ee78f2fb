"""From a model that ends in a loss to its training model, its eval model and its parameters."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto

from ortcore.frontend import Misuse
from ortcore_training.gradients.model import backward
from ortcore_training.models import noise
from ortcore_training.models.counts import add_counts
from ortcore_training.models.editing import (
    Nodes,
    all_nodes,
    attribute,
    is_standard,
    prune,
    replace_all,
    set_attribute,
    with_inputs_for,
)
from ortcore_training.models.layout import Layout, gradient_name

# Marks a frozen parameter that stays a constant of the models.
CONSTANT = "ortcore.constant"

_TRAINABLE = TensorProto.FLOAT, TensorProto.DOUBLE
_FLOATS = *_TRAINABLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
# Providers want these operators' float operands as constants.
_OF_CONSTANTS = (
    *("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear"),
    *("MatMulNBits", "GatherBlockQuantized"),
)


class Built(NamedTuple):
    training: onnx.ModelProto
    evaluation: onnx.ModelProto
    trainable: list[TensorProto]
    frozen: list[TensorProto]


def build_models(
    model: onnx.ModelProto,
    requires_grad: Collection[str],
    frozen_params: Collection[str],
    custom_ops: Sequence[Callable[..., Any]] = (),
) -> Built:
    """The gradient is that of the sum of the model's first output."""
    graph = model.graph
    statistics = _statistics(graph)
    requires_grad = set(requires_grad) - statistics
    _check_trainable(graph, requires_grad)
    named = {*requires_grad, *frozen_params, *statistics}
    parameters = [tensor for tensor in graph.initializer if tensor.name in named]
    trainable = [tensor for tensor in parameters if tensor.name in requires_grad]
    frozen = [tensor for tensor in parameters if tensor.name not in requires_grad]
    _mark_constants(graph, frozen)
    fed = {tensor.name for tensor in parameters if not is_constant(tensor)}

    evaluation = with_inputs_for(model, fed)
    layout = Layout(
        role="eval",
        inputs=[value.name for value in evaluation.graph.input if value.name not in fed],
        outputs=[value.name for value in graph.output],
        parameters=[tensor.name for tensor in parameters],
        trainable=[tensor.name for tensor in trainable],
    )
    training = _training_model(with_inputs_for(model, fed), layout, custom_ops)
    _switch_off_training(evaluation.graph)
    layout.attach(evaluation)
    return Built(training, evaluation, trainable, frozen)


def _check_trainable(graph: onnx.GraphProto, names: Collection[str]) -> None:
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    if not names:
        raise Misuse("There is nothing to train: name some initializers in requires_grad.")
    for name in sorted(names):
        if name not in types:
            raise Misuse(f"requires_grad names {name!r}, which is not an initializer of the model.")
        if types[name] not in _TRAINABLE:
            kind = TensorProto.DataType.Name(types[name]).lower()
            raise Misuse(f"{name!r} is of type {kind}, and only float and double can be trained.")


def _mark_constants(graph: onnx.GraphProto, frozen: Sequence[TensorProto]) -> None:
    """Shapes, axes, scalars and quantized weights decide how a model is compiled."""
    needed = {name for n in all_nodes(graph) if n.op_type in _OF_CONSTANTS for name in n.input}
    for tensor in frozen:
        if tensor.data_type not in _FLOATS or not tensor.dims or tensor.name in needed:
            tensor.metadata_props.add(key=CONSTANT)


def is_constant(tensor: TensorProto) -> bool:
    return any(entry.key == CONSTANT for entry in tensor.metadata_props)


def _keeps_statistics(node: onnx.NodeProto) -> bool:
    """Before opset 14, further outputs stand for training mode."""
    if not is_standard(node, "BatchNormalization"):
        return False
    return bool(attribute(node, "training_mode", any(node.output[1:])))


def _statistics(graph: onnx.GraphProto) -> set[str]:
    """The running means and variances."""
    constants = {tensor.name for tensor in graph.initializer}
    outermost = {node.output[0] for node in graph.node if _keeps_statistics(node)}
    names = set()
    for node in filter(_keeps_statistics, all_nodes(graph)):
        if node.output[0] not in outermost or not constants.issuperset(node.input[3:]):
            raise Misuse(
                f"BatchNormalization node {node.name!r} is in training mode, so it must be in the "
                "main graph, and its running mean and variance must be initializers."
            )
        names.update(node.input[3:])
    return names


def _chain_statistics(model: onnx.ModelProto) -> dict[str, str]:
    """Each statistic's next value. A layer that is applied twice updates its statistics twice."""
    add, latest = Nodes(model), dict[str, str]()
    for node in filter(_keeps_statistics, model.graph.node):
        node.output.extend([""] * (3 - len(node.output)))
        for read, written in ((3, 1), (4, 2)):
            name = node.input[read]
            node.input[read] = latest.get(name, name)
            latest[name] = node.output[written] = node.output[written] or add.name("running")
    return latest


def _switch_off_training(graph: onnx.GraphProto) -> None:
    outputs = {value.name for value in graph.output}
    for node in list(all_nodes(graph)):
        if is_standard(node, "Dropout"):
            del node.input[2:]
        elif _keeps_statistics(node):
            for old, new in zip(node.input[3:], node.output[1:]):
                if new in outputs:
                    graph.node.append(onnx.helper.make_node("Identity", [old], [new]))
            del node.output[1:]
            if attribute(node, "training_mode"):
                set_attribute(node, "training_mode", 0)


def _training_model(
    model: onnx.ModelProto, layout: Layout, custom_ops: Sequence[Callable[..., Any]]
) -> onnx.ModelProto:
    updates = _chain_statistics(model)
    counts = add_counts(model, layout.outputs[0], layout.inputs)
    total = Nodes(model)("ReduceSum", layout.outputs[0], keepdims=0)
    kept = list(dict.fromkeys([*layout.outputs, *updates.values(), *counts]))
    model = backward(model, total, layout.trainable, outputs=kept, custom_ops=custom_ops)
    outputs = {value.name: value for value in model.graph.output}
    names = [*kept, *map(gradient_name, layout.trainable)]
    replace_all(model.graph.output, [outputs[name] for name in names])
    prune(model.graph)
    draws = noise.spell_random_nodes(model)
    replace(layout, role="training", updates=updates, draws=draws, counts=counts).attach(model)
    return model
