"""Kernel tables, keyed by domain, operator, version range and types."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from ortcore.contract.provider import Refusal
from ortcore.graph.nodes import attributes, input_at

Function = TypeVar("Function", bound=Callable[..., Any])
Types = Mapping[int, Collection[ir.DataType]]

# Keyword parameters that describe the node instead of naming one of its attributes.
_NODE_FACTS: Mapping[str, Callable[[ir.Node], Any]] = {
    "node": lambda node: node,
    "version": lambda node: node.version,
    "n_outputs": lambda node: len(node.outputs),
}


@dataclass(frozen=True)
class Kernel:
    """A function for one operator over a closed range of its versions."""

    domain: str
    op_type: str
    since: int
    until: int
    # Allowed element types by input position; an input that is not named may have any.
    types: Types
    function: Callable[..., Any]
    is_factory: bool = False
    check: Callable[[ir.Node], str | None] | None = None

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(n for n, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY)

    @functools.cached_property
    def takes_any_attribute(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())

    def bind(self, node: ir.Node) -> Callable[..., Any]:
        """The function with the node's attributes applied: it takes the inputs alone."""
        given = {
            name: value
            for name, value in attributes(node).items()
            if name in self.keywords or self.takes_any_attribute
        }
        given |= {name: fact(node) for name, fact in _NODE_FACTS.items() if name in self.keywords}
        if self.is_factory:
            return self.function(**given)
        return functools.partial(self.function, **given) if given else self.function

    def clashes_with(self, other: "Kernel") -> bool:
        if self.until < other.since or other.until < self.since:
            return False
        shared = self.types.keys() & other.types.keys()
        return all(set(self.types[i]) & set(other.types[i]) for i in shared)

    def type_mismatch(self, node: ir.Node) -> str | None:
        for position, allowed in self.types.items():
            value = input_at(node, position)
            if value is not None and value.dtype not in allowed:
                found = "an unknown type" if value.dtype is None else value.dtype.name.lower()
                names = ", ".join(sorted(dtype.name.lower() for dtype in allowed))
                return f"input {position} of {self.op_type} has {found}; the kernel takes {names}"
        return None


class KernelRegistry:
    """A provider's kernels.

    `newest` gives, for each domain, the last opset that the kernels were written against. It
    closes every range left open, so that a later definition is never assumed to be the same.
    """

    def __init__(self, newest: Mapping[str, int]) -> None:
        self.newest = dict(newest)
        self._kernels: dict[tuple[str, str], list[Kernel]] = {}

    def __iter__(self) -> Iterator[Kernel]:
        return (kernel for kernels in self._kernels.values() for kernel in kernels)

    def register(
        self,
        *op_types: str,
        domain: str = "",
        since: int = 1,
        until: int | None = None,
        types: Collection[ir.DataType] | Types = (),
        factory: bool = False,
        check: Callable[[ir.Node], str | None] | None = None,
    ) -> Callable[[Function], Function]:
        """Decorate a kernel.

        A kernel takes the node's inputs by position (None for one left out) and its attributes
        as keyword-only parameters, which may also be `node`, `version` and `n_outputs`. It
        returns a value, or a tuple of at least as many values as the node has outputs.

        Args:
            since, until: the operator versions, inclusive, that the kernel implements.
            types: element types of the first input, or a mapping by input position.
            factory: the function takes only the keywords, once at compile time, and returns
                the function of the inputs. Use it to prepare weights or tables.
            check: gives a reason to refuse a node that version and types let through.
        """
        by_input: Types = types if isinstance(types, Mapping) else {0: types} if types else {}
        last = self.newest[domain] if until is None else until

        def decorate(function: Function) -> Function:
            for op_type in op_types:
                self.add(Kernel(domain, op_type, since, last, by_input, function, factory, check))
            return function

        return decorate

    def add(self, kernel: Kernel) -> None:
        known = self._kernels.setdefault((kernel.domain, kernel.op_type), [])
        for other in known:
            if kernel.clashes_with(other):
                raise ValueError(
                    f"Two kernels for {kernel.op_type} overlap in versions and types: "
                    f"{kernel.since}-{kernel.until} and {other.since}-{other.until}."
                )
        known.append(kernel)

    def extended(self, kernels: Iterable[Kernel]) -> "KernelRegistry":
        """A copy in which `kernels` replace any others for their operators."""
        copy = KernelRegistry(self.newest)
        for kernel in kernels:
            copy.add(kernel)
        copy._kernels = self._kernels | copy._kernels
        return copy

    def knows(self, domain: str, op_type: str) -> bool:
        return (domain, op_type) in self._kernels

    def find(self, node: ir.Node) -> Kernel | Refusal:
        """The node's kernel, or whether its operator, version, type or form is the obstacle."""
        known = self._kernels.get((node.domain, node.op_type))
        if not known:
            operator = f"{node.domain}.{node.op_type}".lstrip(".")
            return Refusal(node, "operator", f"no kernel for {operator}")
        current = [k for k in known if k.since <= (node.version or 0) <= k.until]
        if not current:
            ranges = ", ".join(dict.fromkeys(f"{k.since}-{k.until}" for k in known))
            detail = f"no kernel for version {node.version} of {node.op_type}, only for {ranges}"
            return Refusal(node, "version", detail)
        mismatches = [kernel.type_mismatch(node) for kernel in current]
        if None not in mismatches:
            return Refusal(node, "type", "; ".join(map(str, mismatches)))
        kernel = current[mismatches.index(None)]
        unknown = sorted(node.attributes.keys() - kernel.keywords)
        if unknown and not kernel.takes_any_attribute:
            return Refusal(node, "attribute", f"{node.op_type} has no attribute {unknown[0]!r}")
        if kernel.check and (reason := kernel.check(node)):
            return Refusal(node, "attribute", reason)
        return kernel
