import itertools
import random

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.planning.partitioner import partition, tangled
from ortcore.plugin import Claim, Device
from ortcore.testing import assert_close, make_model, open_session
from tests.core import fakes


def random_dag(rng, size):
    return [rng.sample(range(unit), min(unit, rng.randint(0, 3))) for unit in range(size)]


def fewest_waves(owners, sources):
    """By breadth-first search over every order in which owners could take turns."""
    frontier = {frozenset()}
    for waves in itertools.count():
        if any(len(done) == len(owners) for done in frontier):
            return waves
        following = set()
        for done, owner in itertools.product(frontier, set(owners)):
            grown = set(done)
            for unit, reads in enumerate(sources):
                if owners[unit] == owner and grown.issuperset(reads):
                    grown.add(unit)
            following.add(frozenset(grown))
        frontier = following


@pytest.mark.parametrize("providers", [1, 2, 3, 4])
def test_waves_cover_the_graph_in_order(providers):
    rng = random.Random(providers)
    for _ in range(200):
        sources = random_dag(rng, rng.randint(0, 30))
        owners = [rng.randrange(providers) for _ in sources]
        waves = partition(owners, sources)
        wave_of = {unit: wave for wave, units in enumerate(waves) for unit in units}
        assert sorted(unit for units in waves for unit in units) == list(range(len(sources)))
        assert all(len({owners[unit] for unit in units}) == 1 for units in waves)
        assert all(wave_of[s] <= wave_of[u] for u, reads in enumerate(sources) for s in reads)
        if providers <= 2:
            assert len(waves) == fewest_waves(owners, sources)


def test_a_value_is_computed_in_the_wave_that_needs_it():
    # Unit 1 is ready at once, but only unit 3 reads it.
    assert partition([0, 0, 1, 0], [[], [], [0], [1, 2]]) == [[0], [2], [1, 3]]


def test_tangled_finds_only_what_a_cycle_involves():
    assert tangled([[], [0, 2], [1], [2]]) == {1, 2}


OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Max": np.maximum,
    "Neg": np.negative,
    "Tanh": np.tanh,
}


class Grouping(fakes.Fake):
    """Claims its nodes in arbitrary pairs, many of which would make a cycle."""

    def claim(self, graph, free, context):
        replies = list(super().claim(graph, free, context))
        nodes = [reply.nodes[0] for reply in replies if isinstance(reply, Claim)]
        random.Random(len(nodes)).shuffle(nodes)
        yield from (reply for reply in replies if not isinstance(reply, Claim))
        yield from (Claim(*nodes[start : start + 2]) for start in range(0, len(nodes), 2))


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
@pytest.mark.parametrize("seed", range(60))
def test_random_claims_give_the_uncut_answer(seed):
    rng = random.Random(seed)
    x = np.random.default_rng(seed).standard_normal((2, 3))
    values, nodes = {"x": x, "w": x[0] / 2}, []
    for number in range(rng.randint(1, 25)):
        op_type = rng.choice(list(OPERATORS))
        inputs = rng.choices(list(values), k=OPERATORS[op_type].nin)
        values[f"v{number}"] = OPERATORS[op_type](*(values[name] for name in inputs))
        nodes.append(make_node(op_type, inputs, [f"v{number}"], name=f"n{number}"))
    outputs = [nodes[-1].output[0], *rng.choices(list(values), k=3)]
    rng.shuffle(nodes)
    model = make_model(nodes, {"x": (np.float64, ["rows", 3])}, None, {"w": values["w"]})
    del model.graph.output[:]
    for name in outputs:
        model.graph.output.add(name=name)

    kinds = [
        Grouping,
        fakes.SecondDevice,
        fakes.SecondDevice,
        fakes.FixedShapes,
        fakes.FailingCompiler,
    ]
    providers = [
        fakes.fake(
            kind,
            f"P{number}",
            node_names={node.name for node in nodes if rng.random() < 0.4},
            key=Device("fake", number),
            broken=("Neg",),
            blames=seed % 2,
        )
        for number, kind in enumerate(rng.sample(kinds, 3))
    ]
    session = open_session(model, [*providers, fakes.NUMPY])
    assert_close(session.run(None, {"x": x}), [values[name] for name in outputs], 1e-12, 1e-12)

    available = {"x"}
    for part in session.explain().partitions:
        assert available.issuperset(part.inputs)
        available.update(part.outputs)
    assert all(entry.reason for entry in session.explain().declined)
