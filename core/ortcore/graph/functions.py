"""A model's local functions, with recursion and runaway expansion refused before inlining."""

from collections.abc import Container, Iterable, Iterator
from typing import TypeAlias

import onnx

from ortcore.contract.errors import InvalidGraph
from ortcore.graph import limits
from ortcore.graph.ordering import sort_nodes
from ortcore.graph.schemas import find_schema, newest_opsets

_Key: TypeAlias = tuple[str, str, str]


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opset_imports(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {standard_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not isinstance(domain, str) or not 0 <= version < 2**31:
            raise InvalidGraph(f"The import of opset {version} of domain {domain!r} is malformed.")
    return opsets


class LocalFunctions:
    def __init__(self, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self._functions: dict[_Key, onnx.FunctionProto] = {}
        for function in functions:
            domain = standard_domain(function.domain)
            if not find_schema(domain, function.name, newest_opsets().get(domain, 0)):
                self._functions[domain, function.name, function.overload] = function
        self._sorted: dict[int, tuple[onnx.FunctionProto, list[onnx.NodeProto]]] = {}
        # Each function's nodes once inlined, and the depth of the calls below it.
        self._measures: dict[int, tuple[int, int]] = {}
        self._inlined = 0

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        if not self._functions:
            return None
        return self._functions.get((standard_domain(node.domain), node.op_type, node.overload))

    def sorted_nodes(
        self, function: onnx.FunctionProto, known: Container[str]
    ) -> list[onnx.NodeProto]:
        if id(function) not in self._sorted:
            self._sorted[id(function)] = function, sort_nodes(function.node, known)
        return self._sorted[id(function)][1]

    def check_expansion(self, graph: onnx.GraphProto) -> None:
        calls = filter(None, map(self.called_by, _all_nodes(graph.node) if self._functions else ()))
        _check_size(sum(self._measure(function, ())[0] for function in calls))

    def count_inlined_node(self) -> None:
        """A graph passed as an attribute can multiply nodes that `check_expansion` cannot see."""
        self._inlined += 1
        _check_size(self._inlined)

    def _measure(self, function: onnx.FunctionProto, callers: tuple[int, ...]) -> tuple[int, int]:
        if id(function) in callers:
            raise InvalidGraph(f"Function {function.name!r} is recursive, which ONNX forbids.")
        if id(function) not in self._measures:
            _check_depth(len(callers) + 1, function)
            size = depth = 0
            for node in _all_nodes(function.node):
                size += 1
                if callee := self.called_by(node):
                    inner_size, inner_depth = self._measure(callee, (*callers, id(function)))
                    size, depth = size + inner_size, max(depth, inner_depth)
            _check_depth(depth + 1, function)
            self._measures[id(function)] = size, depth + 1
        return self._measures[id(function)]


def _check_depth(depth: int, function: onnx.FunctionProto) -> None:
    if depth > limits.MAX_CALL_DEPTH:
        raise InvalidGraph(
            f"Function calls nest deeper than the limit of {limits.MAX_CALL_DEPTH} at "
            f"{function.name!r}."
        )


def _check_size(nodes: int) -> None:
    if nodes > limits.MAX_INLINED_NODES:
        raise InvalidGraph(
            f"Inlining the model's functions passes the limit of {limits.MAX_INLINED_NODES} nodes."
        )


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g.node)
