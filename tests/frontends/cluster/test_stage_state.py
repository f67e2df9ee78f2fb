"""What keeps a decoder's cache and mask from crossing between stages, with no cluster."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.frontend import ModelEngine, Settings, load, requests_from
from ortcore.testing import make_model
from ortcore_cluster.compact import bytes_sent, compacted, expanded
from ortcore_cluster.stage_state import StageStates, Turn
from tests.frontends.cluster.test_planning import Case
from tests.frontends.decoders import carry, decoder


@pytest.mark.parametrize("dtype", [bool, "i1", "f2", ml_dtypes.bfloat16, "f4", "i8", "f8", "c16"])
def test_compacting_keeps_every_bit(dtype):
    random = np.random.default_rng(0)
    for runs in (0, 1, 3, 400):
        values = random.choice([0.0, -0.0, 1, -2, *[np.nan] * (dtype in ("f2", "f4"))], runs)
        array = np.repeat(values, 2 * random.integers(1, 99, runs)).astype(dtype).reshape(2, -1)
        for view in (array, array.T, array[:, ::3], np.ones((), dtype)):
            back = expanded(compacted(view))
            assert (back.shape, back.dtype, back.tobytes()) == (view.shape, dtype, view.tobytes())


@pytest.mark.parametrize(
    "make", [np.ones, np.arange, lambda n: np.where(np.arange(n) < n - 50, -np.inf, 0)]
)
def test_masks_and_ranges_take_the_same_bytes_at_any_length(make):
    assert bytes_sent(compacted(make(100))) == bytes_sent(compacted(make(100_000))) < 100


@pytest.mark.parametrize("form", ["builder", "spelled", "half"])
def test_no_cut_parts_a_cache_from_its_attention(form):
    case = Case(decoder(form, layers=4))
    indexed = case.planner.indexed
    for budget in range(150_000, 400_000, 30_000):
        replica, *_ = case.plan(*(case.host(str(n), budget=budget) for n in range(6)))
        assert len(replica.stages) > 1
        for stage in replica.stages:
            nodes = [indexed.nodes[node] for node in stage.nodes]
            read = {v.name for n in nodes if n.op_type != "Shape" for v in n.inputs if v}
            kept = [present for present, past in carry(4).items() if past in read]
            assert kept == [present for present in carry(4) if present in stage.outputs]
            attentions = [n for n in nodes if n.op_type in ("Softmax", "GroupQueryAttention")]
            assert 2 * len(attentions) == len(kept)


def test_a_stage_grows_its_cache_in_place_and_can_take_a_turn_again():
    rows = np.float32, ["n", 2]
    model = make_model(
        [make_node("Concat", ["past", "x"], ["all"], axis=0)], {"past": rows, "x": rows}
    )
    engine = ModelEngine(load(model), requests_from(["NativeExecutionProvider"]), Settings())
    states = StageStates(engine)

    def turn(completed, value, **feed):
        feed["x"] = np.full((1, 2), value, np.float32)
        outputs = states.run(Turn(7, completed, {"all": "past"}, ["all"], []), feed, [])
        return outputs["all"][:, 0].tolist()

    assert turn(0, 1, past=np.zeros((0, 2), np.float32)) == [1]
    assert turn(1, 2) == [1, 2]
    assert turn(1, 3) == [1, 3]
    assert turn(2, 4) == [1, 3, 4]
    assert np.shares_memory(*(state.outputs["all"] for state in states._states[7].values()))
