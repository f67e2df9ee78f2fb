"""Choosing the kind of executable for a partition."""

import functools
import itertools

import onnx_ir as ir

from ortcore.plugin import Compiled, Context, Executable, Instruction, Schedule, constant, extract
from ortcore_openvino.device import Target
from ortcore_openvino.running.background import Budget
from ortcore_openvino.running.compiler import Compiler
from ortcore_openvino.running.executables import PlainExecutable, SteeredExecutable, is_steered
from ortcore_openvino.running.saved import SavedExecutable, saved_attributes
from ortcore_openvino.running.store import Store
from ortcore_openvino.running.variants import Variants
from ortcore_openvino.steering import Steered


def assemble(
    graph: ir.Graph, target: Target, budget: Budget, store: Store | None, context: Context
) -> Executable:
    def build(steered: Steered) -> Variants:
        return Variants(Compiler(steered, target, context, store), budget)

    if any(map(Compiled.of, graph)):
        return _with_saved_parts(graph, target, budget, store, context)
    if is_steered(graph):
        return SteeredExecutable(graph, build, context)
    return PlainExecutable(build(Steered(graph)), functools.partial(saved_attributes, target))


def _with_saved_parts(
    graph: ir.Graph, target: Target, budget: Budget, store: Store | None, context: Context
) -> Schedule:
    """Each EPContext node is called apart, as is each run of ordinary nodes between them."""
    instructions = []
    for _, group in itertools.groupby(graph, lambda node: Compiled.of(node) and node):
        nodes = list(group)
        piece: ir.Node | ir.Graph = nodes[0]
        if saved := Compiled.of(nodes[0]):
            executable: Executable = SavedExecutable(nodes[0], saved, target, context)
        else:
            piece = extract(nodes)
            executable = assemble(piece, target, budget, store, context)
        read, written = (
            [v.name if v else None for v in side] for side in (piece.inputs, piece.outputs)
        )
        instructions.append(Instruction(executable.__call__, read, written, takes_run=True))
    return Schedule(
        [str(value.name) for value in graph.inputs],
        {name: constant(value) for name, value in graph.initializers.items()},
        instructions,
        [str(value.name) for value in graph.outputs],
    )
