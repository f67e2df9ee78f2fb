"""Rewriting nodes from before opset 7, which no provider runs, as nodes of opset 7.

It works node by node, where ranks are inferred. ONNX's version converter lacks several of these
steps, leaves PRelu's slopes on the wrong axis, and broadcasts only fixed shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract import errors
from ortcore.graph.expansion import Expansion
from ortcore.graph.names import Names
from ortcore.graph.nodes import attributes, constant, describe, dims, is_read, rank
from ortcore.graph.schemas import find_schema
from ortcore.graph.tensors import constant_value
from ortcore.graph.validate import check_node

OLDEST_OPSET = 7

# Hints for memory planning, and whether Y is wanted, which an output's name now says.
_DROPPED = ("consumed_inputs", "output_sequence")


def is_outdated(node: ir.Node) -> bool:
    if node.domain or (node.version or 0) >= OLDEST_OPSET:
        return False
    own, oldest = (find_schema("", node.op_type, v) for v in (node.version or 0, OLDEST_OPSET))
    return own is not None and oldest is not None and oldest.version > own.version


def upgrade(node: ir.Node, operands: Sequence[ir.Value | None], names: Names) -> Expansion:
    """`operands` carry what is known of the node's inputs."""
    old = _OldNode(node, operands, names)
    outputs = _RULES.get(node.op_type, _OldNode.rewritten)(old) or old.rewritten()
    return Expansion(old.nodes, old.stand_ins, [*outputs, *[None] * len(node.outputs)])


class _OldNode:
    """Rules edit `inputs` and `given`, and add nodes around the rewritten one."""

    def __init__(self, node: ir.Node, operands: Sequence[ir.Value | None], names: Names) -> None:
        self.node, self.operands = node, operands
        self.stand_ins = {value: ir.Value(name=value.name) for value in node.inputs if value}
        self.inputs = [value and self.stand_ins[value] for value in node.inputs]
        self.given = {
            k: v for k, v in attributes(node, defaults=False).items() if k not in _DROPPED
        }
        self.nodes: list[ir.Node] = []
        self._names = names

    def rewritten(self, outputs: Sequence[str] | None = None) -> Sequence[ir.Value]:
        """The node itself, with its own outputs unless others are named."""
        outputs = outputs or [value.name or "" for value in self.node.outputs]
        return self._add(self.node.op_type, self.node.name, self.inputs, outputs, self.given)

    def helper(self, op_type: str, x: ir.Value | None, output: str = "", **given: Any) -> ir.Value:
        name = self.fresh(op_type)
        return self._add(op_type, name, [x], [output or name], given)[0]

    def fresh(self, hint: str) -> str:
        return self._names.fresh(f"{self.node.name}/{hint}")

    def integers(self, values: Sequence[int]) -> ir.Value:
        return constant_value(self.fresh("integers"), np.array(values, np.int64))

    def constant_integers(self, position: int) -> list[int]:
        """The first versions of some operators take counts in the data's floating-point type."""
        array = constant(self.operands[position])
        if array is None or array.dtype.kind not in "fiu" or not (abs(array) < 2.0**63).all():
            raise self.refusal(f"input {position} is not a constant number")
        return [int(value) for value in array.flat]

    def refusal(self, reason: str) -> Exception:
        return errors.NotImplemented(
            f"{describe(self.node)} has version {self.node.version} of its operator, and cannot "
            f"be converted to opset {OLDEST_OPSET}: {reason}. Export the model again."
        )

    def _add(
        self,
        op_type: str,
        name: str | None,
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[str],
        given: dict[str, Any],
    ) -> Sequence[ir.Value]:
        schema = find_schema("", op_type, OLDEST_OPSET)
        assert schema is not None
        node = ir.Node(
            "",
            op_type,
            inputs,
            [ir.Attr(key, schema.attribute_types[key], value) for key, value in given.items()],
            outputs=[ir.Value(name=output) for output in outputs],
            version=schema.version,
            name=name,
        )
        check_node(node, schema)
        self.nodes.append(node)
        return node.outputs


def _broadcasting(old: _OldNode) -> Sequence[ir.Value]:
    """The second operand's axes start at `axis`. Without one, or with -1, they are the last."""
    broadcasts, axis = old.given.pop("broadcast", 0), old.given.pop("axis", -1)
    return _aligned_at(old, axis) if broadcasts and axis != -1 else old.rewritten()


def _aligned_at(old: _OldNode, axis: int) -> Sequence[ir.Value]:
    first, second = rank(old.operands[0]), dims(old.operands[1])
    if second is not None and set(second) <= {1}:
        return old.rewritten()
    if not 0 <= axis <= (64 if first is None else first - len(second or ())):
        raise old.refusal(f"its second input does not fit the first at axis {axis}")
    if first is not None and second is not None:
        if trailing := tuple(range(len(second), first - axis)):
            old.inputs[1] = old.helper("Unsqueeze", old.inputs[1], axes=trailing)
        return old.rewritten()
    # With their axes reversed, operands of any rank line up at the end.
    if axis:
        old.inputs[1] = old.helper("Unsqueeze", old.inputs[1], axes=tuple(range(axis)))
    old.inputs = [old.helper("Transpose", value) for value in old.inputs]
    (result,) = old.rewritten([old.fresh("reversed")])
    return [old.helper("Transpose", result, str(old.node.outputs[0].name))]


def _prelu(old: _OldNode) -> Sequence[ir.Value]:
    """A vector has a slope for each channel."""
    if rank(old.operands[1]) is None:
        raise old.refusal("the rank of its slope is unknown")
    is_per_channel = rank(old.operands[1]) == 1 and rank(old.operands[0]) not in (0, 1)
    return _aligned_at(old, 1) if is_per_channel else old.rewritten()


def _gemm(old: _OldNode) -> None:
    old.given.pop("broadcast", None)


def _batch_normalization(old: _OldNode) -> Sequence[ir.Value]:
    """From opset 7, a node trains if it has more than one output."""
    y, *statistics = old.node.outputs
    is_test = old.given.pop("is_test", not statistics)
    if not is_test and not statistics:
        raise old.refusal("is_test is 0, which asks for training, but it has one output")
    if is_test and any(map(is_read, statistics)):
        raise old.refusal("its statistics are read, and is_test leaves them undefined")
    if is_test and rank(old.operands[1]) == 1:
        old.given.pop("spatial", None)  # It says how training gathers the statistics.
    return old.rewritten([y.name or ""] if is_test else None)


def _dropout(old: _OldNode) -> None:
    if not old.given.pop("is_test", 1) and old.given.get("ratio") != 0:
        raise old.refusal("is_test is 0, which asks for training")


def _cast(old: _OldNode) -> None:
    if (kind := ir.DataType.__members__.get(old.given["to"].upper())) is None:
        raise old.refusal(f"{old.given['to']!r} is not the name of a type")
    old.given["to"] = int(kind)


def _concat(old: _OldNode) -> None:
    old.given.setdefault("axis", 1)


def _lp_pool(old: _OldNode) -> None:
    p = old.given.get("p", 2.0)
    if not (p.is_integer() and abs(p) < 2**31):
        raise old.refusal(f"p is {p:g}, and must be a whole number")
    old.given["p"] = int(p)


def _pad(old: _OldNode) -> None:
    old.given["pads"] = old.given.pop("paddings")


def _reshape(old: _OldNode) -> None:
    if "shape" not in old.given:
        raise old.refusal("it has no shape")
    old.inputs.append(old.integers(old.given.pop("shape")))


def _selu(old: _OldNode) -> None:
    """The first version's defaults have fewer digits."""
    old.given = {name: attributes(old.node)[name] for name in ("alpha", "gamma")}


def _split(old: _OldNode) -> None:
    if any(old.inputs[1:]):
        old.given["split"] = tuple(old.constant_integers(1))
    del old.inputs[1:]


def _tile(old: _OldNode) -> None:
    """The first version repeats along one axis."""
    tiles, axis, count = old.constant_integers(1), old.constant_integers(2), rank(old.operands[0])
    if count is None or len(tiles) != 1 or len(axis) != 1 or not -count <= axis[0] < count:
        raise old.refusal("it needs one count and one axis, of an input whose rank is known")
    old.inputs[1:] = [old.integers([tiles[0] if n == axis[0] % count else 1 for n in range(count)])]


def _upsample(old: _OldNode) -> None:
    old.given["scales"] = 1.0, 1.0, old.given.pop("height_scale"), old.given.pop("width_scale")
    if old.given.get("mode") == "bilinear":
        old.given["mode"] = "linear"


# A rule that returns no outputs has only edited the node's inputs and attributes.
_RULES: dict[str, Callable[[_OldNode], Sequence[ir.Value] | None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _broadcasting),
    **dict.fromkeys(("And", "Or", "Xor", "Equal", "Greater", "Less"), _broadcasting),
    **dict.fromkeys(("LpPool", "GlobalLpPool"), _lp_pool),
    "BatchNormalization": _batch_normalization,
    "Cast": _cast,
    "Concat": _concat,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "PRelu": _prelu,
    "Pad": _pad,
    "Reshape": _reshape,
    "Selu": _selu,
    "Split": _split,
    "Tile": _tile,
    "Upsample": _upsample,
}
