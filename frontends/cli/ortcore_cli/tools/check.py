"""Finding the node at which a placement departs from the exact run, and a remedy."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortcore.errors import OrtcoreError
from ortcore.frontend import (
    CPU,
    ProviderRequest,
    Settings,
    Source,
    Value,
    catalog,
    extract,
    fallbacks_ignored,
    remove_dead_nodes,
    save_arrays,
    to_proto,
)
from ortcore_cli.tools.divergence import NodeError, distance, exact_outputs, is_random, trace_errors
from ortcore_cli.tools.setup import Feed, Setup, as_providers

DEFAULT_TOLERANCE = 1e-4
_GROWTH_ROWS = 10
# The newest IR version that a reproducer claims, so that other runtimes open it too.
_PORTABLE_IR_VERSION = 10


@dataclass
class CheckResult:
    tolerance: float
    # The relative L2 error of each of the model's outputs. Empty if the model is random.
    output_errors: dict[str, float]
    # The first node beyond the tolerance, or None.
    culprit: NodeError | None = None
    # "own": it is wrong on its own inputs. "accumulated": smaller errors add up or grow here.
    # "fused": it is wrong only while the provider may merge it with its neighbours.
    cause: str = ""
    # The nodes that add most to the error, in the graph's order.
    growth: list[NodeError] = field(default_factory=list)
    # A `providers` list that was run and stays within the tolerance.
    remedy: list[Any] | None = None
    reproducer: list[Path] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        within = all(error <= self.tolerance for error in self.output_errors.values())
        return self.culprit is None and within


def check(
    model: Source,
    feed: Feed,
    providers: Sequence[Any] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    *,
    output: str | Path | None = None,
    custom_ops: Iterable[Any] = (),
    settings: Settings | None = None,
) -> CheckResult:
    """Compare `providers` with the exact run. A reproducer goes in the folder `output`."""
    return Checker(Setup.parse(model, providers, custom_ops, settings), feed, tolerance).run(output)


class Checker:
    def __init__(self, setup: Setup, feed: Feed, tolerance: float) -> None:
        self.requests = setup.requests or [ProviderRequest(CPU, {})]
        self.setup = setup.prepared().on(*self.requests)
        self.feed, self.tolerance = feed, tolerance
        self.nodes = list(self.setup.model.graph)
        self.exact = exact_outputs(self.setup, feed)
        self.comparable = not any(map(is_random, self.nodes))

    def run(self, output: str | Path | None) -> CheckResult:
        names = [port.name for port in self.setup.model.outputs]
        result = CheckResult(self.tolerance, dict(zip(names, self.output_errors(self.requests))))
        if not self.nodes:
            return result
        with fallbacks_ignored():
            errors, values = trace_errors(self.setup, self.feed)
            position, result.cause = self.find_culprit(errors, result.ok)
            if position is None:
                return result
            result.culprit, result.growth = errors[position], _growth(errors)
            remedies = self.remedies(position, errors) if self.comparable else ()
            result.remedy = next((as_providers(r) for r in remedies if not self.diverges(r)), None)
            if output is not None:
                result.reproducer = self.write_reproducer(position, values, Path(output))
        return result

    def output_errors(self, requests: Sequence[ProviderRequest]) -> list[float]:
        (outputs,) = self.setup.on(*requests).outputs(self.feed)
        return list(map(distance, outputs, self.exact)) if self.comparable else []

    def diverges(self, requests: Sequence[ProviderRequest]) -> bool:
        try:
            return max(self.output_errors(requests), default=0) > self.tolerance
        except OrtcoreError:
            return True

    def find_culprit(self, errors: Sequence[NodeError], outputs_ok: bool) -> tuple[int | None, str]:
        beyond = [at for at, found in enumerate(errors) if found.own_error > self.tolerance]
        if beyond:
            return beyond[0], "own"
        if outputs_ok:
            return None, ""
        if beyond := [at for at, found in enumerate(errors) if found.error > self.tolerance]:
            return beyond[0], "accumulated"

        def diverges_up_to(last: int) -> bool:
            later = [node.name or "" for node in self.nodes[last + 1 :]]
            return self.diverges(_excluding(self.requests, "exclude_nodes", later))

        position = bisect.bisect_left(range(len(errors)), True, key=diverges_up_to)
        return min(position, len(errors) - 1), "fused"

    def remedies(
        self, position: int, errors: Sequence[NodeError]
    ) -> Iterator[list[ProviderRequest]]:
        """From the smallest change to the largest."""
        culprit, requests = errors[position], self.requests
        faulty = [found for found in errors if found.own_error > self.tolerance] or [culprit]
        if len(faulty) <= _GROWTH_ROWS:
            yield _excluding(requests, "exclude_nodes", [found.node for found in faulty])
        for at, request in enumerate(requests):
            for key in request.options:
                fewer = {k: v for k, v in request.options.items() if k != key}
                yield [*requests[:at], request._replace(options=fewer), *requests[at + 1 :]]
        yield _excluding(requests, "exclude_ops", [*dict.fromkeys(f.op_type for f in faulty)])
        yield [r for r in requests if r.name != culprit.provider] or [ProviderRequest(CPU, {})]

    def write_reproducer(
        self, position: int, values: Mapping[str, Value], folder: Path
    ) -> list[Path]:
        """The fewest nodes up to the culprit that still diverge, with the inputs that they had."""
        outputs, length = [value for value in self.nodes[position].outputs if value.name], 1
        while True:
            window = self.nodes[max(position + 1 - length, 0) : position + 1]
            graph = _needed_for(window, outputs)
            small = self.setup.with_graph(graph)
            feed = {port.name: values[port.name] for port in small.model.inputs}
            expected = exact_outputs(small, feed)
            (actual,) = small.outputs(feed)
            if distance(actual, expected) > self.tolerance or length > position:
                break
            length *= 2

        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / name for name in ("model.onnx", "inputs.npz", "expected.npz")]
        proto, _ = to_proto(graph)
        needed = onnx.helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)
        proto.ir_version = max(needed, _PORTABLE_IR_VERSION)
        onnx.save(proto, paths[0])
        results = {port.name: value for port, value in zip(small.model.outputs, expected)}
        for path, arrays in zip(paths[1:], (feed, results)):
            save_arrays(path, {k: v for k, v in arrays.items() if isinstance(v, np.ndarray)})
        return paths


def _needed_for(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> ir.Graph:
    graph = extract(nodes, outputs)
    remove_dead_nodes(graph)
    return extract(list(graph), list(graph.outputs))


def _excluding(
    requests: Sequence[ProviderRequest], key: str, names: Sequence[str]
) -> list[ProviderRequest]:
    """`requests` with `names` taken from every provider but the exact one."""

    def extended(request: ProviderRequest) -> ProviderRequest:
        kind = request.kind or catalog().providers.get(request.name)
        given = request.options.get(key, ())
        merged = [*(given.split(",") if isinstance(given, str) else given), *names]
        if kind and kind.last_resort:
            return request
        return request._replace(options={**request.options, key: merged})

    return [extended(request) for request in requests]


def _growth(errors: Sequence[NodeError]) -> list[NodeError]:
    def added(at: int) -> float:
        found = errors[at]
        return found.error - found.inherited_error if found.error > found.inherited_error else 0.0

    largest = sorted(range(len(errors)), key=added, reverse=True)[:_GROWTH_ROWS]
    return [errors[at] for at in sorted(largest) if added(at) > 0]
