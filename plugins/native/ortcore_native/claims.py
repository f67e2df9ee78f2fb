"""Claiming a node by lowering it alone, into a program that is thrown away."""

from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from ortcore.plugin import (
    Claim,
    Refusal,
    Unsupported,
    attributes,
    bodies,
    constant,
    describe,
    dims,
    is_read,
    rank,
    reads,
    shape_operands,
    static_shape,
    tensor_dtype,
)
from ortcore_native.lowering.graph import is_loop
from ortcore_native.lowering.nodes import lower_node
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.strings import vectorizer_of, vocabulary
from ortcore_native.lowering.table import ANY, FUSED, MOVABLE, NIBBLES, TAKES_STRINGS, registry
from ortcore_native.lowering.trials import may_change_rank, only_viable_branch, stand_in
from ortcore_native.rewrites import text
from ortcore_native.target import Target

# A larger constant's values decide no claim.
_SMALL_ELEMENTS = 64


class Claimer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._answers: dict[Hashable, Unsupported | None] = {}

    def answers(self, free: Sequence[ir.Node]) -> Iterator[Claim | Refusal]:
        offered, grouped = set(free), set[ir.Node]()
        for node in free:
            if node in grouped:
                continue
            try:
                group = self._group(node, offered)
            except Unsupported as obstacle:
                yield obstacle.refusal(node)
            else:
                grouped.update(group)
                yield Claim(*group)

    def _group(self, node: ir.Node, offered: set[ir.Node]) -> Sequence[ir.Node]:
        """The node, with any later ones that it can only be lowered together with."""
        group = [node]
        if (node.domain, node.op_type) in text.OPERATORS:
            group = text.word_counting(node)
            if group[0] is not node or not offered.issuperset(group):
                raise Unsupported("the nodes that count words with it are not all free", "operator")
        if obstacle := self._obstacle(group[-1]):
            raise Unsupported(str(obstacle), obstacle.code)
        return group

    def _obstacle(self, node: ir.Node, tried: set[ir.Node] | None = None) -> Unsupported | None:
        """Within a body, `tried` has the nodes that have been lowered along with an earlier one."""
        has_bodies = (node.op_type == "If" and not node.domain) or is_loop(node)
        if node.domain == FUSED:
            return Unsupported(f"the domain {FUSED} is not for models", "operator")
        if not has_bodies and isinstance(found := registry.find(node), Refusal):
            return Unsupported(found.detail, found.code)
        if node.op_type == "DictVectorizer":
            return _vectorizer_obstacle(node)
        types = MOVABLE if node.op_type in TAKES_STRINGS else ANY
        written = () if node.op_type == "ZipMap" else filter(is_read, node.outputs)
        for value in (*reads(node), *written):
            if tensor_dtype(value) not in types and not _is_nibbles_for(node, value):
                return Unsupported(f"{value.name!r} is not a tensor of numbers or booleans", "type")
        if has_bodies:
            own = self._if_obstacle(node, tried) if node.op_type == "If" else _loop_obstacle(node)
            return own or self._inner_obstacle(node)
        if node in (tried or ()) or any(rank(value) is None for value in reads(node)):
            return None  # It is lowered when a call shows the ranks, or the nodes before it do.
        for sizes in (node.inputs[position] for position in shape_operands(node)):
            if sizes is not None and static_shape(sizes) is None and sizes.is_graph_input():
                return None
        key = _signature(node)
        if key not in self._answers:
            self._answers[key] = self._trial(node)
        return self._answers[key]

    def _inner_obstacle(self, node: ir.Node) -> Unsupported | None:
        place = "a branch" if node.op_type == "If" else "its body"
        tried = set[ir.Node]()
        for inner in (inner for body in bodies(node).values() for inner in body):
            if obstacle := self._obstacle(inner, tried):
                return Unsupported(f"{describe(inner)} in {place}: {obstacle}", obstacle.code)
        return None

    def _if_obstacle(self, node: ir.Node, tried: set[ir.Node] | None) -> Unsupported | None:
        if not may_change_rank(node):
            return None
        # Only within a body is it sure to share a partition with the nodes that follow it.
        if tried is None or (viable := only_viable_branch(node, self._target)) is None:
            return Unsupported("its branches may give tensors of different ranks", "shape")
        tried.update(viable.followers)
        return None

    def _trial(self, node: ir.Node) -> Unsupported | None:
        p = Program(self._target, is_trial=True)

        try:
            lower_node(p, node, [None if v is None else stand_in(p, v) for v in node.inputs])
        except Unsupported as obstacle:
            return Unsupported(str(obstacle), obstacle.code)
        except ValueError as error:
            return Unsupported(str(error))
        return None


def _vectorizer_obstacle(node: ir.Node) -> Unsupported | None:
    if node.inputs[0] is None or vectorizer_of(node.inputs[0]) is not node:
        return Unsupported("another node or graph reads its map too", "operator")
    if tensor_dtype(node.outputs[0]) not in ANY:
        return Unsupported("its map does not hold numbers", "type")
    try:
        vocabulary(node)
    except Unsupported as obstacle:
        return obstacle
    return None


def _loop_obstacle(node: ir.Node) -> Unsupported | None:
    body = bodies(node)["body"]
    if node.op_type == "Scan" and (node.version or 0) < 9:
        return Unsupported("its version has a batch axis", "operator")
    if any(rank(value) is None for value in (*body.inputs, *body.outputs[1:])):
        return Unsupported("a value that it carries or stacks may change its rank", "shape")
    if any(tensor_dtype(value) not in ANY for value in (*body.inputs, *body.outputs)):
        return Unsupported("it carries what is not a tensor of numbers or booleans", "type")
    return None


def _is_nibbles_for(node: ir.Node, value: ir.Value) -> bool:
    """Whether `value` is a constant of 4-bit integers, and the node's lowering takes those."""
    if tensor_dtype(value) not in NIBBLES or value.const_value is None:
        return False
    found = registry.find(node)
    return not isinstance(found, Refusal) and value.dtype in found.types.get(0, ())


def _signature(node: ir.Node) -> Hashable:
    """Equal for the nodes of a model's repeated layers."""

    def described(value: ir.Value) -> Hashable:
        array = constant(value)
        data = array is not None and (array.size > _SMALL_ELEMENTS or array.tobytes())
        return value.dtype, dims(value), data

    given = attributes(node, defaults=False)
    if not all(isinstance(value, Hashable) for value in given.values()):
        return node
    inputs = tuple([value and described(value) for value in node.inputs])
    outputs = tuple([is_read(value) and value.dtype for value in node.outputs])
    return node.domain, node.op_type, node.version, tuple(given.items()), inputs, outputs
