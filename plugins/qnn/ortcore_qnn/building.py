"""From a partition's nodes to a finalized QNN graph."""

from collections.abc import Iterator

import onnx_ir as ir

from ortcore.plugin import CompileError, Unsupported
from ortcore_qnn.binding.graph import Graph
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.claims import lower_alone
from ortcore_qnn.interface import Interface
from ortcore_qnn.lowering.lower import Lowered, Lowering, SessionSetup
from ortcore_qnn.lowering.units import find_units
from ortcore_qnn.options import QnnOptions


def lower_graph(setup: SessionSetup, graph: ir.Graph) -> Lowered:
    lowering = Lowering(setup, graph.inputs)
    blamed: list[ir.Node] = []
    try:
        for unit in find_units(list(graph)):
            blamed = list(unit.nodes)
            lowering.lower(unit)
        outputs = []
        for value in graph.outputs:
            blamed = list(filter(None, [value.producer()]))
            outputs.append((value, lowering.output(value)))
        lowered = lowering.finish(outputs)
    except Unsupported as error:
        raise CompileError(str(error), blamed) from None
    if not lowered.spec.inputs:
        raise CompileError("its results are constant, and a QNN graph needs an input")
    return lowered


def build_graph(
    setup: SessionSetup, graph: ir.Graph, name: str, options: QnnOptions
) -> tuple[Graph, Interface]:
    lowered = lower_graph(setup, graph)
    tuning = options.vtcm_mb, options.htp_graph_finalization_optimization_mode
    try:
        built = Graph.build(setup.backend, name, lowered.spec, *tuning)
    except QnnError as error:
        raise CompileError(str(error), list(_culprits(setup, graph))) from None
    return built, lowered.interface


def _culprits(setup: SessionSetup, graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that do not compile alone either. The library does not say which it failed on."""
    nodes = set(graph)
    for unit in find_units(list(graph)):
        try:
            if (spec := lower_alone(setup, unit, nodes).spec).inputs:
                Graph.build(setup.backend, "trial", spec)
        except (Unsupported, QnnError):
            yield from unit.nodes
