"""If, Loop and Scan. The backward pass runs a body again, and differentiates that.

A loop keeps the state that each iteration starts from, so a state must keep its shape.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.frontend import RANDOM
from ortcore.plugin import Unsupported, captures, constant, describe, input_at, walk
from ortcore_training.gradients.control_flow import formal, scan, shaped_like, type_as_stack
from ortcore_training.gradients.forward import Copier
from ortcore_training.gradients.reverse import differentiate, is_real
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Tensor


def _is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout" or input_at(node, 2) is None:
        return node.op_type in RANDOM - {"Dropout"}
    training = constant(node.inputs[2])
    return training is None or bool(training.any())


def _wanted(call: Call) -> list[Tensor]:
    """The captured values whose gradients are needed."""
    for node in filter(_is_random, walk([call.node])):
        raise Unsupported(f"{describe(node)} in its body would draw other numbers when run again")
    found = [Tensor(call.graph, value) for value in captures(call.node)]
    wanted = list(filter(call.needs, found))
    for value in (*call.node.outputs, *(x.value for x in wanted)):
        if not isinstance(value.type, ir.TensorType):
            raise Unsupported(f"{value.name!r} is not known to be a tensor")
    return wanted


def _for_captures(call: Call, wanted: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensors:
    found = {x.value: dx for x, dx in zip(wanted, gradients, strict=True)}
    return list(map(found.get, captures(call.node)))


def _pulled_back(
    call: Call, body: ir.Graph, inputs: Sequence[Tensor], dys: Tensors, wrt: Sequence[Tensor]
) -> list[Tensor]:
    graph, start = call.graph, len(call.graph.nodes)
    outputs = Copier(graph).run(body, inputs)
    # What is learnt of a copy's shape holds only in this body.
    seeds = [(y, shaped_like(dy.op("Identity"), y)) for y, dy in zip(outputs, dys) if dy]
    return [dx or x.zeros_like() for x, dx in zip(wrt, differentiate(graph, start, seeds, wrt))]


@gradient_rule("If", every_output=True)
def conditional(
    call: Call, dys: Tensors, condition: Tensor, *_: Tensor, **branches: ir.Graph
) -> Tensors:
    wanted = _wanted(call)

    def backwards(branch: ir.Graph) -> ir.Graph:
        return call.graph.body([], lambda: _pulled_back(call, branch, [], dys, wanted))

    given = {name: backwards(branch) for name, branch in branches.items()}
    gradients = call.graph.ops("If", len(wanted), condition, **given)  # type: ignore[arg-type]
    return None, *_for_captures(call, wanted, list(map(shaped_like, gradients, wanted)))


def _history(call: Call, body: ir.Graph, state: ir.Value) -> Tensor:
    """Have the forward node output what an input of its body was in each iteration."""
    graph, node = call.graph, call.node
    copy = graph.new_value(f"{state.name}/kept", state.type, state.shape).value
    name, version = f"{copy.name}/Identity", graph.version("", "Identity")
    body.append(ir.Node("", "Identity", [state], outputs=[copy], version=version, name=name))
    body.outputs.append(copy)
    node.resize_outputs(len(body.outputs) - (node.op_type == "Loop"))
    node.outputs[-1].name = graph.new_value(f"{state.name}/history").value.name
    for key in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attributes[key] = ir.AttrInt64s(key, [*node.attributes[key].as_ints(), 0])
    return type_as_stack(call.outputs[-1], state)


def _final_gradients(call: Call, dys: Tensors, states: Sequence[Tensor]) -> dict[int, Tensor]:
    """By position, for the states that have gradients."""
    real = [n for n, state in enumerate(states) if is_real(state.value)]
    return {n: dys[n] or call.outputs[n].zeros_like() for n in real}


@gradient_rule("Scan", every_output=True)
def scanning(call: Call, dys: Tensors, *operands: Tensor, body: ir.Graph, **given: Any) -> Tensors:
    wanted, count = _wanted(call), len(body.inputs) - given["num_scan_inputs"]
    states, scanned = operands[:count], operands[count : len(body.inputs)]
    finals = _final_gradients(call, dys, states)
    stacked = {n: dy for n, dy in enumerate(dys[count:]) if dy}
    varying = [n for n, x in enumerate(scanned) if call.needs(x)]
    histories = [_history(call, body, state) for state in body.inputs[:count]]

    def of(key: str, positions: Sequence[int]) -> list[int]:
        return [given[key][n] if key in given else 0 for n in positions]

    def step(*formals: Tensor) -> list[Tensor]:
        rest = iter(formals)
        seeds = {n: next(rest) for n in finals}
        totals = [next(rest) for _ in wanted]
        inputs = [shaped_like(next(rest), state) for state in states]
        inputs += [next(rest) for _ in scanned]
        seeds |= {count + n: next(rest) for n in stacked}
        wrt = [*(inputs[n] for n in finals), *wanted, *(inputs[count + n] for n in varying)]
        found = _pulled_back(call, body, inputs, list(map(seeds.get, range(len(dys)))), wrt)
        for n, total in enumerate(totals, len(finals)):
            found[n] = total + found[n]
        return found

    inputs, outputs = range(len(scanned)), list(stacked)
    directions = [0] * count + of("scan_input_directions", inputs)
    directions += of("scan_output_directions", outputs)
    found = scan(
        [*finals.values(), *(x.zeros_like() for x in wanted)],
        [*histories, *scanned, *stacked.values()],
        step,
        [0] * count + of("scan_input_axes", inputs) + of("scan_output_axes", outputs),
        scan_input_directions=[1 - direction for direction in directions],
        scan_output_axes=of("scan_input_axes", varying) or None,
        scan_output_directions=[1 - d for d in of("scan_input_directions", varying)] or None,
    )
    carried = len(finals) + len(wanted)
    by_input = dict(zip(finals, found)) | {count + n: dx for n, dx in zip(varying, found[carried:])}
    gradients = map(by_input.get, range(len(body.inputs)))
    return *gradients, *_for_captures(call, wanted, found[len(finals) : carried])


@gradient_rule("Loop", every_output=True)
def looping(call: Call, dys: Tensors, *operands: Any, body: ir.Graph) -> Tensors:
    graph, wanted, count = call.graph, _wanted(call), len(body.inputs) - 2
    states = operands[2 : 2 + count]
    finals = _final_gradients(call, dys, states)
    counters, *histories = (_history(call, body, v) for v in (body.inputs[0], *body.inputs[2:]))
    iterations, true = graph.tensor([counters.size(0)]).reshape([]), graph.tensor(np.True_)
    carried = [*finals.values(), *(x.zeros_like() for x in wanted)]
    formals = [formal(graph, x) for x in (iterations, true, *carried)]

    def step(done: Tensor, going: Tensor, *rest: Tensor) -> list[Tensor]:
        index = iterations - done - 1
        inputs = [counters.op("Gather", index), true.reshape_like(Tensor(graph, body.inputs[1]))]
        inputs += [shaped_like(kept.op("Gather", index), x) for kept, x in zip(histories, states)]
        seeds = dict(zip(finals, rest))
        seeds |= {n: dy.op("Gather", index) for n, dy in enumerate(dys) if dy and n >= count}
        wrt = [*(inputs[2 + n] for n in finals), *wanted]
        found = _pulled_back(call, body, inputs, [None, *map(seeds.get, range(len(dys)))], wrt)
        totals = [total + dx for total, dx in list(zip(rest, found))[len(finals) :]]
        return [going, *found[: len(finals)], *totals]

    backwards = graph.body(formals, lambda: step(*formals))
    found = graph.ops("Loop", len(carried), iterations, true, *carried, body=backwards)
    found = list(map(shaped_like, found, [*(states[n] for n in finals), *wanted]))
    gradients = map(dict(zip(finals, found)).get, range(count))
    return None, None, *gradients, *_for_captures(call, wanted, found[len(finals) :])
