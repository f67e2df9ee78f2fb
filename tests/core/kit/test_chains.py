import numpy as np
import onnx_ir as ir
from numpy.testing import assert_array_equal

from ortcore.plugin import Chain, elementwise_chains

# Reverse is not elementwise.
FUNCTIONS = {"Neg": np.negative, "Add": np.add, "Max": np.maximum, "Reverse": np.flip}


def value(name, shape=(4,)):
    return ir.Value(name=name, shape=ir.Shape(shape))


def apply(nodes, op_type, *inputs, shape=(4,)):
    nodes.append(ir.Node("", op_type, inputs, outputs=[value(f"v{len(nodes)}", shape)]))
    return nodes[-1].outputs[0]


def chains_of(nodes, *outputs):
    graph = ir.Graph([], outputs, nodes=nodes)
    return elementwise_chains(list(graph), lambda node: node.op_type != "Reverse")


def test_a_chain_lists_each_term_once_and_after_its_operands():
    chain = Chain("y", {"y": ["a", "b", "a"], "a": ["x"], "b": ["a", "w", "x"]}.get)
    assert (chain.inputs, chain.steps, chain.is_too_large) == (["x", "w"], ["a", "b", "y"], False)


def test_a_value_that_one_chain_reads_twice_is_fused():
    nodes, x = [], value("x")
    a = apply(nodes, "Neg", x)
    b = apply(nodes, "Neg", a)
    y = apply(nodes, "Add", a, b)
    (chain,) = chains_of(nodes, y)
    assert (chain.inputs, chain.steps) == ([x], [a, b, y])


def test_outputs_values_read_elsewhere_and_broadcast_values_are_stored():
    nodes = []
    small = apply(nodes, "Neg", value("s", (1,)), shape=(1,))
    output = apply(nodes, "Add", value("x"), small)
    shared = apply(nodes, "Neg", output)
    y = apply(nodes, "Add", shared, apply(nodes, "Reverse", shared))
    assert [c.steps for c in chains_of(nodes, output, y)] == [[small], [output], [shared], [y]]


def test_long_and_wide_chains_are_cut():
    long, wide, y, z = [], [], value("x"), value("x")
    for _ in range(70):
        y = apply(long, "Neg", y)
    for i in range(10):
        z = apply(wide, "Add", z, value(f"w{i}"))
    assert [len(chain.steps) for chain in chains_of(long, y)] == [6, 32, 32]
    assert [len(chain.inputs) for chain in chains_of(wide, z)] == [4, 8]


def compute(result, known):
    node = result.producer()
    known[result] = FUNCTIONS[node.op_type](*(known[x] for x in node.inputs))


def test_random_graphs_give_the_same_answers_when_only_the_chains_results_are_stored():
    rng, fused = np.random.default_rng(0), 0
    for _ in range(50):
        nodes, values = [], [value("x"), value("w")]
        expected = {x: rng.integers(-9, 9, 4) for x in values}
        stored = dict(expected)
        for op_type in rng.choice(list(FUNCTIONS), 20).tolist():
            places = rng.integers(1, min(len(values), 3) + 1, 1 + (op_type in ("Add", "Max")))
            values.append(apply(nodes, op_type, *(values[-at] for at in places)))
            compute(values[-1], expected)
        chains = {chain.steps[-1]: chain for chain in chains_of(nodes, values[-1])}
        for result in values[2:]:
            if result.producer().op_type == "Reverse":
                compute(result, stored)
            elif result in chains:
                registers = {x: stored[x] for x in chains[result].inputs}
                for step in chains[result].steps:
                    compute(step, registers)
                stored[result] = registers[result]
        assert_array_equal(stored[values[-1]], expected[values[-1]])
        fused += len(expected) - len(stored)
    assert fused > 100
