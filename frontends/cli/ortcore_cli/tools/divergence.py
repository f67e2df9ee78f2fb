"""Each node's error in a placement, against the exact run."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortcore.frontend import (
    RANDOM,
    ProviderRequest,
    RunContext,
    Settings,
    Value,
    catalog,
    constant,
    extract,
    walk,
)
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.setup import Feed, Setup, run_feeds


@dataclass(frozen=True)
class NodeError:
    node: str
    op_type: str
    provider: str
    # How far the node's outputs are from the exact run's.
    error: float
    # How far they are from an exact computation on the inputs that the node really had.
    own_error: float
    # The largest error among those inputs.
    inherited_error: float


def exact_outputs(setup: Setup, feed: Feed) -> list[Value]:
    """From the provider of last resort alone, with no session config."""
    kind = catalog().last_resort
    plain = Settings(threads=setup.settings.threads, operators=setup.settings.operators)
    return Setup(setup.model, [ProviderRequest(kind.name, {}, kind)], plain).outputs(feed)[0]


def distance(actual: Value, exact: Value) -> float:
    """As `relative_error`, but an index or a count that differs at all is wholly wrong."""
    if isinstance(exact, list) and isinstance(actual, list) and len(actual) == len(exact):
        return max(map(distance, actual, exact), default=0.0)
    error = relative_error(actual, exact)
    is_index = isinstance(exact, np.ndarray) and exact.dtype == np.int64
    return max(error, 1.0) if is_index and not np.array_equal(actual, exact) else error


def is_random(node: ir.Node) -> bool:
    def draws(inner: ir.Node) -> bool:
        if inner.op_type != "Dropout":
            return inner.op_type in RANDOM
        training = constant(inner.inputs[2]) if len(inner.inputs) > 2 else np.array(False)
        return training is None or bool(training.any())

    return any(map(draws, walk([node])))


def trace_errors(setup: Setup, feed: Feed) -> tuple[list[NodeError], dict[str, Value]]:
    """Each node's error, in order, and every value that the providers computed, by name.

    The prepared model runs with every value as an output, which also stops providers' fusions.
    """
    model = setup.model
    nodes = list(model.graph)
    computed = [value for node in nodes for value in node.outputs if value.name]
    exposed = setup.with_graph(extract(nodes, computed, model.graph.inputs))
    names = [str(value.name) for value in (*model.graph.inputs, *computed)]
    with exposed.open() as engine:
        inputs, _ = engine.execute(None, feed, RunContext())
        actual = dict(zip(names, [*inputs, *run_feeds(engine, feed)[0]]))
        placed = {name: p.provider for p in engine.explain().partitions for name in p.outputs}
    exact = dict(zip(names, [*inputs, *exact_outputs(exposed, feed)]))

    errors: dict[str, float] = {}
    found = []
    after_random: set[str] = set()
    for node in nodes:
        alone = setup.with_graph(extract([node], [value for value in node.outputs if value.name]))
        read = [port.name for port in alone.model.inputs]
        written = [port.name for port in alone.model.outputs]
        own = 0.0
        if not is_random(node):
            expected = exact_outputs(_open_shapes(alone), {n: actual[n] for n in read})
            own = distance([actual[name] for name in written], expected)
        # Two runs draw different numbers, so past a random node only a node's own error counts.
        if is_random(node) or not after_random.isdisjoint(read):
            after_random.update(written)
        errors |= {n: own if n in after_random else distance(actual[n], exact[n]) for n in written}
        found.append(
            NodeError(
                node.name or "",
                node.op_type,
                placed.get(written[0], ""),
                max(errors[name] for name in written),
                own,
                max((errors.get(name, 0.0) for name in read), default=0.0),
            )
        )
    return found, actual


def _open_shapes(setup: Setup) -> Setup:
    """A faulty node before this one may have given a shape that inference rules out."""
    inputs = tuple(replace(port, shape=None) for port in setup.model.inputs)
    return replace(setup, model=replace(setup.model, inputs=inputs))
