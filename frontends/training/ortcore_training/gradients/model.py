"""`backward`: from a model to one that also computes gradients."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from ortcore.errors import InvalidArgument
from ortcore.frontend import Settings, as_operator, collector_paused, load, make_context, to_proto
from ortcore.plugin import walk
from ortcore_training.gradients.forward import copied
from ortcore_training.gradients.reverse import differentiate, is_real
from ortcore_training.gradients.tensor import Tensor
from ortcore_training.gradients.weights import HeldWeights, read_model

ModelSource: TypeAlias = onnx.ModelProto | str | os.PathLike[str] | bytes
CustomOps: TypeAlias = Iterable[Callable[..., Any]]


@collector_paused()
def backward(
    model: ModelSource,
    loss: str,
    wrt: Iterable[str],
    *,
    outputs: Iterable[str] = (),
    custom_ops: CustomOps = (),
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
    forward = _Forward(read_model(model), [loss, *outputs], wrt, gradients, custom_ops)
    y, *others = forward.outputs
    y, xs = _scalar(y, loss), [forward.inputs[name] for name in wrt]
    found = differentiate(forward.graph, 0, [(y, forward.graph.tensor(1, y))], xs)
    dxs = [dx or x.zeros_like() for x, dx in zip(xs, found)]
    result = forward.finish([(loss, y), *zip(gradients, dxs), *zip(outputs, others)])
    for output, name in zip(result.graph.output[1:], wrt):
        output.type.CopyFrom(forward.weights.types[name])
    return result


@collector_paused()
def upgraded(model: ModelSource, *, custom_ops: CustomOps = ()) -> onnx.ModelProto:
    """The same model in the opset that its backward graph would have."""
    proto = read_model(model)
    names = [output.name for output in proto.graph.output]
    forward = _Forward(proto, names, [], [], custom_ops)
    return forward.finish(list(zip(names, forward.outputs)))


class _Forward:
    """The part of a model that computes some of its values, copied into a builder."""

    def __init__(
        self,
        model: onnx.ModelProto,
        outputs: Sequence[str],
        wrt: Collection[str],
        gradients: Sequence[str],
        custom_ops: CustomOps,
    ) -> None:
        self.weights = HeldWeights(model, wrt)
        for name in wrt:
            if (kind := self.weights.types.get(name)) is None:
                raise InvalidArgument(f"{name!r} is neither an initializer nor an input.")
            if not _is_float(kind.tensor_type.elem_type):
                raise InvalidArgument(f"{name!r} has no gradient: it is no floating-point tensor.")
        for name in set(gradients) & {*self.weights.types, *outputs}:
            raise InvalidArgument(f"The model has a value named {name!r}, as a gradient would be.")
        loaded = load(self.weights.model_without_them()).graph
        _set_outputs(loaded, outputs)
        simplify = make_context(Settings(operators=list(map(as_operator, custom_ops)))).simplify
        self.graph, inputs, self.outputs = copied(
            simplify(loaded), [*outputs, *gradients], simplify
        )
        self.inputs = {str(x.value.name): x for x in inputs}

    def finish(self, outputs: Sequence[tuple[str, Tensor]]) -> onnx.ModelProto:
        graph = self.graph.finish(list(self.inputs.values()), outputs, "backward")
        domains = {"", *(node.domain for node in walk(graph))}
        for domain in graph.opset_imports.keys() - domains:
            del graph.opset_imports[domain]
        result, _ = to_proto(graph)
        # ONNX Runtime refuses an IR version that is newer than it is.
        result.ir_version = onnx.helper.find_min_ir_version_for(result.opset_import, True)
        # Runtimes infer the rest themselves.
        foreign = {value.name for node in graph if node.domain for value in node.outputs}
        kept = [info for info in result.graph.value_info if info.name in foreign]
        result.graph.ClearField("value_info")
        result.graph.value_info.extend(kept)
        self.weights.put_into(result, {v.name for v in graph.inputs if v.uses()})
        return result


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
