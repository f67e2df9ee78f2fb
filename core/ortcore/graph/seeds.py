"""Seeding the random operators that the model gives no seed."""

import onnx_ir as ir

from ortcore.graph.folding import RANDOM
from ortcore.graph.nodes import walk

# Most operators keep their seed as a float32, which holds whole numbers up to this.
_SEEDS = 2**24


def add_seeds(graph: ir.Graph, seed: int) -> None:
    random = (node for node in walk(graph) if node.op_type in RANDOM and not node.domain)
    for number, node in enumerate(random):
        own = (seed * 1_000_003 + number) % _SEEDS
        if node.op_type != "Dropout":
            node.attributes.setdefault("seed", ir.AttrFloat32("seed", float(own)))
        elif (node.version or 0) >= 12:
            node.attributes.setdefault("seed", ir.AttrInt64("seed", own))
