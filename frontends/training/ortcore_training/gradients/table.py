"""The two tables: rules that give a node's gradients, and definitions by simpler operators."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx_ir as ir

from ortcore.plugin import Unsupported, attributes
from ortcore_training.gradients.builder import Builder
from ortcore_training.gradients.tensor import Tensor

MICROSOFT = "com.microsoft"

Tensors: TypeAlias = Sequence[Tensor | None]
Function: TypeAlias = Callable[..., Tensor | Tensors | None]
_Function = TypeVar("_Function", bound=Function)


@dataclass(frozen=True)
class Call:
    """A node of the forward pass, as its rule sees it."""

    graph: Builder
    node: ir.Node
    varying: Collection[ir.Value]

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self.graph, value) for value in self.node.outputs]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    def output(self, position: int, name: str, dtype: ir.DataType = ir.DataType.BOOL) -> Tensor:
        """An output of the first one's shape, which the node is given if it was left out."""
        self.node.resize_outputs(max(len(self.node.outputs), position + 1))
        value = self.node.outputs[position]
        if not value.name:
            value.name = self.graph.new_value(f"{self.node.name}/{name}").value.name
            value.type, value.shape = ir.TensorType(dtype), self.y.value.shape
        self.graph.shapes.assign(value, self.graph.shapes.of(self.y.value))
        return Tensor(self.graph, value)

    def needs(self, x: Tensor | None) -> bool:
        """Whether the gradient of this input is wanted."""
        return x is not None and x.value in self.varying

    def again(self, *inputs: Any, **changes: Any) -> Tensor:
        """The same operator, with the same attributes, on other inputs."""
        given = attributes(self.node, defaults=False) | changes
        return self.graph.op(self.node.op_type, *inputs, domain=self.node.domain, **given)


class Rule(NamedTuple):
    function: Function
    broadcasts: bool
    every_output: bool


RULES: dict[tuple[str, str], Rule] = {}
DEFINITIONS: dict[tuple[str, str], Function] = {}


def gradient_rule(
    *op_types: str, domain: str = "", broadcasts: bool = False, every_output: bool = False
) -> Callable[[_Function], _Function]:
    """Register `rule(call, dy, *inputs, **attributes)`, which returns each input's gradient.

    None stands for zeros. The rule replaces any earlier one for the operator.

    Args:
        broadcasts: the gradients have the output's shape, and are to be summed to each input's.
        every_output: `dy` is a list, with None for each output that has no gradient.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise TypeError('gradient_rule needs a name, as in @gradient_rule("Cube", domain="mine")')

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            RULES[domain, op_type] = Rule(function, broadcasts, every_output)
        return function

    return register


def definition(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Register `function(*inputs, **attributes)`, which computes the operator's outputs."""

    def register(function: _Function) -> _Function:
        DEFINITIONS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def flat(call: Call, dy: Tensor, *inputs: Tensor | None, **_: Any) -> Tensors:
    """The rule of an operator whose slope is zero wherever it has one."""
    return [None] * len(inputs)


def apply(function: Function, node: ir.Node, *arguments: Any) -> Tensors:
    """Call a rule or a definition. It refuses a node with inputs or attributes that it lacks."""
    given = attributes(node)
    try:
        inspect.signature(function).bind(*arguments, **given)
    except TypeError as error:
        raise Unsupported(f"it does not fit the signature of its rule ({error})") from None
    results = function(*arguments, **given)
    return [results] if results is None or isinstance(results, Tensor) else results
