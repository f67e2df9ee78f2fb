"""Fresh value names."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ortcore.graph.nodes import bodies, walk


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        """`hint`, with a number appended if it has been given out before."""
        name = hint
        while name in self._taken:
            count = self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{count}"
        self._taken.add(name)
        return name


def value_names(graph: ir.Graph) -> Iterator[str]:
    """The name of every value in `graph` and its bodies."""
    yield from graph.initializers
    yield from (str(value.name) for value in graph.inputs)
    for node in walk(graph):
        yield from (str(value.name) for value in node.outputs)
        yield from (str(value.name) for body in bodies(node).values() for value in body.inputs)
