"""One pass over a prepared graph, which finds a `Fact` for each value or gives up."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortcore.frontend import RANDOM, Model, constant, describe, dims, input_at, reads, walk
from ortcore_serve.independence import numbering, reshapes
from ortcore_serve.independence.axes import RULES, Node, Parallel, elementwise
from ortcore_serve.independence.facts import ONE, ROWS, Fact, NotProven, Size
from ortcore_serve.independence.shape_arithmetic import computed_entries, entries_of

_KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


@dataclass(frozen=True)
class Independence:
    """If requests' inputs are concatenated along their first axes, so are their outputs.

    That holds, unless the call fails, for requests whose inputs are not empty, agree in their
    other axes, each have one number of rows, and have `equal_axes`.
    """

    # By output, the axis of the rows. None is for an output that is the same for every request.
    output_axes: Mapping[str, int | None]
    # Groups of inputs' axes to which the model gives one name.
    equal_axes: Sequence[Sequence[tuple[str, int]]]


def prove_independence(model: Model) -> Independence:
    """Raises NotProven, with the reason."""
    facts, equal_axes = _input_facts(model)
    for node in model.graph:
        try:
            facts.update(zip(node.outputs, _visit(node, facts)))
        except NotProven as reason:
            raise NotProven(f"{describe(node)} {reason}") from None
        except (LookupError, ValueError):
            raise NotProven(f"{describe(node)} has operands that it cannot take") from None
    axes = {}
    for port, value in zip(model.outputs, model.graph.outputs):
        fact = _fact(value, facts)
        if fact.counts_rows or fact.numbering:
            raise NotProven(f"the output {port.name!r} depends on the rows' number or places")
        axes[port.name] = fact.axis
    return Independence(axes, equal_axes)


def _input_facts(model: Model) -> tuple[dict[ir.Value, Fact], list[list[tuple[str, int]]]]:
    if not model.inputs:
        raise NotProven("the model has no input")
    facts, named = {}, defaultdict[str, list[tuple[str, int]]](list)
    for port, value in zip(model.inputs, model.graph.inputs, strict=True):
        if port.dtype is None or not port.shape or isinstance(port.shape[0], int):
            raise NotProven(f"the input {port.name!r} has no free first axis")
        shape = [ROWS]
        for axis, size in enumerate(port.shape[1:], 1):
            shape.append(Size(size) if isinstance(size, int) else Size.symbol(size or None))
            if size and isinstance(size, str):
                named[size].append((port.name, axis))
        facts[value] = Fact(tuple(shape), 0)
    return facts, [axes for axes in named.values() if len(axes) > 1]


def _fact(value: ir.Value, facts: dict[ir.Value, Fact]) -> Fact:
    if value not in facts:  # A constant.
        facts[value] = _shared(value)
    return facts[value]


def _shared(value: ir.Value) -> Fact:
    return Fact(_shape(value, {}), entries=entries_of(value))


def _visit(node: ir.Node, facts: dict[ir.Value, Fact]) -> list[Fact]:
    if any(map(_may_vary, walk([node]))):
        raise NotProven("may give another result in each call")
    operands = [None if value is None else _fact(value, facts) for value in node.inputs]
    read = [_fact(value, facts) for value in reads(node)]
    if (entries := computed_entries(node, operands)) is not None:
        return [replace(_shared(node.outputs[0]), entries=entries)]
    kind = node.domain, node.op_type
    if kind == ("", "Range") and (fact := numbering.counted(read)):
        return [fact]
    if all(fact.axis is None and not fact.counts_rows for fact in read):
        return _of_shared_operands(node, operands)
    if not any(fact.numbering for fact in read):
        return _of_rows(node, operands)
    if kind in (("", "Gather"), ("", "GatherND")):
        return _of_rows(node, numbering.own_rows(node, *read))
    results = _of_rows(node, operands)
    return [replace(fact, numbering=numbering.numbering_of(node, read)) for fact in results]


def _may_vary(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        training = input_at(node, 2)
        return training is not None and ((array := constant(training)) is None or bool(array.any()))
    return node.op_type in (*RANDOM, "EPContext") or node.domain not in _KNOWN_DOMAINS


def _of_shared_operands(node: ir.Node, operands: Sequence[Fact | None]) -> list[Fact]:
    first, *others = map(_shared, node.outputs)
    # Its sizes' symbols help later, as where positions are added to rows of the same length.
    with contextlib.suppress(NotProven, LookupError, ValueError):
        known = Node(node, operands, first.rank)
        sizes = _carried_sizes(known, RULES[node.domain, node.op_type](known))
        first = replace(first, shape=_shape(node.outputs[0], sizes))
    below = numbering.bound_of(node, [fact for fact in operands if fact])
    return [replace(first, below=below), *others]


def _of_rows(node: ir.Node, operands: Sequence[Fact | None]) -> list[Fact]:
    kind = node.domain, node.op_type
    present = [fact for fact in operands if fact]
    if (special := _reshaped(node, present)) is not None:
        return [special]
    if kind not in RULES or not operands[0]:
        raise NotProven("is not known to keep rows apart")
    # Resize checks its sizes itself.
    if any(fact.counts_rows for fact in (present[:1] if kind == ("", "Resize") else present)):
        raise NotProven("computes with the number of rows")
    rank = next((len(sizes) for sizes in map(dims, node.outputs) if sizes is not None), None)
    if rank is None:
        raise NotProven("has an output of unknown rank")
    known = Node(node, operands, rank)
    return _carried(node, known, RULES[kind](known))


def _reshaped(node: ir.Node, operands: Sequence[Fact]) -> Fact | None:
    """The result of the operators that `Parallel` cannot describe."""
    first = operands[0]
    match node.domain, node.op_type:
        case "", "Identity":
            return first
        case "", "Flatten":
            return reshapes.flatten(node, first)
        case "", "Reshape":
            return reshapes.reshape(node, *operands)
        case "", "ConstantOfShape":
            return reshapes.filled(first)
        case "", "Expand" if not first.counts_rows:
            target = reshapes.filled(operands[1])
            known = Node(node, [first, target], max(first.rank, target.rank))
            return _carried(node, known, elementwise(known))[0]
        case "ai.onnx.ml", "ArrayFeatureExtractor" if first.axis is None and not first.counts_rows:
            return reshapes.looked_up(*operands)
        case "ai.onnx.ml", "ZipMap" if first.axis == 0 and first.rank == 2:
            return Fact(first.sizes[:1], 0)
    return None


def _carried(node: ir.Node, known: Node, parallel: Parallel) -> list[Fact]:
    """The outputs, if all operands with rows have them on one of the parallel axes."""
    sizes = _carried_sizes(known, parallel)
    row_axis, *others = {
        parallel.axes.get(position, {}).get(fact.axis)
        for position, fact in known.operands.items()
        if fact.axis is not None
    }
    if others or row_axis is None or row_axis not in sizes or sizes[row_axis].degree != 1:
        raise NotProven("works across rows")
    shifts = parallel.outputs or dict.fromkeys(range(len(node.outputs)), 0)
    results = []
    for position, value in enumerate(node.outputs):
        if not (value.uses() or value.is_graph_output()):
            results.append(Fact(None))
            continue
        if (shift := shifts.get(position)) is None:
            raise NotProven("has an output that is not known to keep rows apart")
        shape = _shape(value, {axis + shift: size for axis, size in sizes.items()})
        if shape is None or shape[row_axis + shift] != sizes[row_axis]:
            raise NotProven("has an output with no free axis for the rows")
        results.append(Fact(shape, row_axis + shift))
    return results


def _carried_sizes(known: Node, parallel: Parallel) -> dict[int, Size]:
    """The sizes of the first output's parallel axes, where the operands' sizes settle them."""
    given = defaultdict[int, set[Size]](set)
    for position, fact in known.operands.items():
        for axis, target in parallel.axes.get(position, {}).items():
            given[target].add(fact.sizes[axis])
    sizes = {}
    for target, found in given.items():
        if parallel.broadcasts:
            found = found - {ONE} or found
        if len(found) == 1:
            (sizes[target],) = found
        elif parallel.broadcasts:  # The same sizes always broadcast to the same one.
            sizes[target] = Size.symbol(frozenset(found))
    return sizes


def _shape(value: ir.Value, carried: Mapping[int, Size]) -> tuple[Size, ...] | None:
    if (static := dims(value)) is None:
        return None
    return tuple(
        carried.get(axis) or Size.symbol() if size is None else Size(size)
        for axis, size in enumerate(static)
    )
