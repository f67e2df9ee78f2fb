"""Compiling a partition that may mix EPContext nodes with ordinary ones."""

import itertools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from ortcore.contract.errors import CompileError
from ortcore.contract.executable import Compiled, Executable
from ortcore.graph.cut import extract
from ortcore.graph.nodes import constant
from ortcore.runtime.schedule import Instruction, Schedule


def load_or_build(
    graph: ir.Graph,
    load: Callable[[ir.Node, Compiled], Executable],
    build: Callable[[ir.Graph], Executable],
) -> Executable:
    """Load each EPContext node, build each run of other nodes, and call the pieces in order."""
    if not any(map(Compiled.of, graph)):
        return build(graph)
    instructions = []
    notes: list[str] = []
    for _, run in itertools.groupby(graph, lambda node: Compiled.of(node) and node):
        nodes = list(run)
        piece: ir.Node | ir.Graph
        if saved := Compiled.of(nodes[0]):
            piece, executable = nodes[0], load(nodes[0], saved)
        else:
            piece = extract(nodes)
            try:
                executable = build(piece)
            except CompileError as error:  # It blames copies, which the caller does not know.
                raise type(error)(str(error), nodes) from error
        inputs, outputs = _names(piece.inputs), _names(piece.outputs)
        instructions.append(Instruction(executable, inputs, outputs, takes_run=True))
        notes += executable.notes
    weights = {name: constant(value) for name, value in graph.initializers.items()}
    schedule = Schedule(_names(graph.inputs), weights, instructions, _names(graph.outputs))
    schedule.notes = list(dict.fromkeys(notes))
    return schedule


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value is not None]
