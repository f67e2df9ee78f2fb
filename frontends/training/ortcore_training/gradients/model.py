"""`backward`: from a model to one that also computes gradients."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from ortcore.errors import InvalidArgument
from ortcore.frontend import Settings, as_operator, collector_paused, load, make_context, to_proto
from ortcore.plugin import walk
from ortcore_training.gradients.forward import copied
from ortcore_training.gradients.reverse import differentiate, is_real
from ortcore_training.gradients.tensor import Tensor
from ortcore_training.gradients.weights import HeldWeights, read_model


@collector_paused()
def backward(
    model: onnx.ModelProto | str | os.PathLike[str] | bytes,
    loss: str,
    wrt: Iterable[str],
    *,
    outputs: Iterable[str] = (),
    custom_ops: Iterable[Callable[..., Any]] = (),
) -> onnx.ModelProto:
    """A model with the same inputs. It outputs `loss`, then `NAME_grad` for each name in `wrt`.

    Args:
        loss: the name of a floating-point value with one element.
        wrt: names of initializers or inputs.
        outputs: other values to output, after the gradients.
        custom_ops: `custom_op` functions that the model uses.
    """
    wrt, outputs = _names("wrt", wrt), [name for name in _names("outputs", outputs) if name != loss]
    gradients = [f"{name}_grad" for name in wrt]
    weights = HeldWeights(read_model(model), wrt)
    _check_names(weights.types, wrt, gradients, [loss, *outputs])
    loaded = load(weights.model_without_them()).graph
    _set_outputs(loaded, [loss, *outputs])
    simplify = make_context(Settings(operators=list(map(as_operator, custom_ops)))).simplify
    graph, inputs, (y, *others) = copied(simplify(loaded), [loss, *gradients, *outputs], simplify)

    by_name = {x.value.name: x for x in inputs}
    y, xs = _scalar(y, loss), [by_name[name] for name in wrt]
    found = differentiate(graph, 0, [(y, graph.tensor(1, y))], xs)
    dxs = [dx or x.zeros_like() for x, dx in zip(xs, found)]
    named = [(loss, y), *zip(gradients, dxs), *zip(outputs, others)]

    result = _written(graph.finish(inputs, named, "backward"))
    weights.put_into(result, {x.value.name for x in inputs if x.value.uses()})
    for output, name in zip(result.graph.output[1:], wrt):
        output.type.CopyFrom(weights.types[name])
    return result


def _written(graph: ir.Graph) -> onnx.ModelProto:
    domains = {"", *(node.domain for node in walk(graph))}
    for domain in graph.opset_imports.keys() - domains:
        del graph.opset_imports[domain]
    model, _ = to_proto(graph)
    # ONNX Runtime refuses an IR version that is newer than it is.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, True)
    # Runtimes infer the other types themselves.
    foreign = {value.name for node in graph if node.domain for value in node.outputs}
    kept = [info for info in model.graph.value_info if info.name in foreign]
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(kept)
    return model


def _check_names(
    types: Mapping[str, onnx.TypeProto],
    wrt: Sequence[str],
    gradients: Sequence[str],
    outputs: Sequence[str],
) -> None:
    for name, gradient in zip(wrt, gradients):
        if name not in types:
            raise InvalidArgument(f"{name!r} is neither an initializer nor an input.")
        if not _is_float(types[name].tensor_type.elem_type):
            raise InvalidArgument(f"{name!r} has no gradient: it is no floating-point tensor.")
        if gradient in types or gradient in outputs:
            raise InvalidArgument(
                f"The model has a value {gradient!r}, which is a gradient's name."
            )


def _is_float(element_type: int) -> bool:
    return element_type in set(ir.DataType) and ir.DataType(element_type).is_floating_point()


def _names(parameter: str, names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if len(set(listed)) < len(listed):
        raise InvalidArgument(f"`{parameter}` has a name twice.")
    return listed


def _set_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    computed = (value for node in graph for value in node.outputs if value.name)
    values = {v.name: v for v in (*graph.initializers.values(), *graph.inputs, *computed)}
    for name in names:
        if name not in values:
            listed = ", ".join(repr(value.name) for value in graph.outputs[:10])
            raise InvalidArgument(f"The model has no value {name!r}. Its outputs are {listed}.")
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in names)


def _scalar(loss: Tensor, name: str) -> Tensor:
    if not is_real(loss.value) or any(size != 1 for size in loss.dims or ()):
        raise InvalidArgument(
            f"The loss must be one floating-point number, and {name!r} is {loss.value.type} of "
            f"shape {loss.dims}. Reduce it, as with ReduceMean."
        )
    return loss if loss.dims == () else loss.reshape([])
