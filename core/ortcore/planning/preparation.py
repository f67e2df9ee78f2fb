"""A loaded model, made ready for providers under a session's settings."""

from dataclasses import replace
from typing import cast

import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.memory import Transfers
from ortcore.contract.plan import Port
from ortcore.contract.provider import Context
from ortcore.graph.collector import collector_paused
from ortcore.graph.model import Model
from ortcore.graph.nodes import dims, tensor_dtype
from ortcore.graph.simplify import Simplifier
from ortcore.graph.types import type_name
from ortcore.planning.discovery import LastResort, catalog
from ortcore.planning.settings import Settings
from ortcore.runtime.feeds import InputChecker, unknown_name


def make_context(settings: Settings, model: Model | None = None) -> Context:
    kernels = cast(LastResort, catalog().start_last_resort())
    operators = catalog().operators | {(o.domain, o.op_type): o for o in settings.operators}
    return Context(
        Simplifier(kernels, operators),
        threads=settings.threads,
        shared_threads=settings.shared_threads,
        strict=settings.strict,
        profiling=settings.profiler is not None,
        config=dict(settings.config),
        model_path=model.path if model else None,
        log=settings.log,
        cache=settings.cache,
    )


@collector_paused()
def prepare(model: Model, settings: Settings, context: Context) -> Model:
    """The model with its free dimensions fixed as asked, and its graph simplified."""
    inputs = tuple(_fixed(port, settings) for port in model.inputs)
    for name in settings.shapes.keys() - {port.name for port in inputs}:
        raise unknown_name("input", name, [port.name for port in inputs])
    changed = {new.name: new.sizes for new, old in zip(inputs, model.inputs) if new != old}
    graph = context.simplify(model.graph, changed)
    outputs = tuple(_described(port, value) for port, value in zip(model.outputs, graph.outputs))
    return replace(model, graph=graph, inputs=inputs, outputs=outputs)


def _fixed(port: Port, settings: Settings) -> Port:
    if port.name in settings.shapes:
        shape = tuple(settings.shapes[port.name])
        InputChecker(port, Transfers(())).check_shape(shape)
        return replace(port, shape=shape)
    if port.shape is None:
        return port
    sizes = [settings.dimensions.get(d, d) if isinstance(d, str) else d for d in port.shape]
    for axis, denotation in enumerate(port.denotations):
        if not isinstance(sizes[axis], int):
            sizes[axis] = settings.denotations.get(denotation.lower(), sizes[axis])
    return replace(port, shape=tuple(sizes))


def _described(port: Port, value: ir.Value) -> Port:
    """The declared output, with what inference adds."""
    computed = type_name(value.type)
    if port.dtype is not None and tensor_dtype(value) is not None and computed != port.type:
        raise InvalidGraph(
            f"Output {port.name!r} is declared as {port.type}, but the graph computes {computed}."
        )
    shape, inferred = port.shape, dims(value)
    if inferred is not None:
        names = shape if shape is not None and len(shape) == len(inferred) else inferred
        shape = tuple(name if size is None else size for size, name in zip(inferred, names))
    return Port(port.name, port.type or computed, shape)
