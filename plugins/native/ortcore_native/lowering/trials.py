"""Lowering nodes into a program that is thrown away, to learn whether they can be."""

import itertools
from typing import NamedTuple

import onnx_ir as ir

from ortcore.plugin import Unsupported, bodies, constant, dims, rank, reads
from ortcore_native.lowering.nodes import lower_node
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.strings import held_constant, held_type
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.target import Target


def stand_in(p: Program, value: ir.Value) -> Tensor:
    if (array := constant(value)) is not None:
        return held_constant(p, array)
    if (shape := dims(value)) is None:
        raise Unsupported(f"the rank of {value.name!r} is not known", "shape")
    return p.input(held_type(value), shape)


def may_change_rank(choice: ir.Node) -> bool:
    """Whether a node reads a result of this If whose rank depends on the branch."""
    return any(value.uses() and rank(value) is None for value in choice.outputs)


class Viable(NamedTuple):
    branch: str
    # The later nodes that depend on the If. They can be lowered after that branch.
    followers: list[ir.Node]


def only_viable_branch(choice: ir.Node, target: Target) -> Viable | None:
    """The one branch of an If that can succeed, if the other's ranks make a later node invalid.

    scikit-learn's exporter writes such an If for each column of a KNNImputer.
    """
    viable = []
    for name, body in bodies(choice).items():
        try:
            viable.append(Viable(name, _followers(Program(target, is_trial=True), choice, body)))
        except ValueError:
            continue
        except Unsupported:
            return None
    return viable[0] if len(viable) == 1 else None


def _followers(p: Program, choice: ir.Node, branch: ir.Graph) -> list[ir.Node]:
    values = {own: stand_in(p, result) for own, result in zip(choice.outputs, branch.outputs)}
    found = []
    for node in itertools.dropwhile(lambda node: node is not choice, choice.graph or ()):
        if not values.keys().isdisjoint(reads(node)):
            operands = [None if v is None else values.get(v) or stand_in(p, v) for v in node.inputs]
            results = zip(node.outputs, lower_node(p, node, operands))
            values.update((value, result) for value, result in results if result is not None)
            found.append(node)
    return found
