"""What a call costs, and values that stay on the device."""

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from benchmarks import models
from benchmarks.gpu.chat_model import TINY, chat_model, feed_for
from ortcore.errors import InvalidArgument
from ortcore.testing import make_model, open_session, run_model
from tests.frontends import decoders
from tests.plugins.cuda.support import F16, F32, NUMPY, assert_near, random
from tests.plugins.webgpu.support import WEBGPU, open_strictly, provider, session_for

pytestmark = pytest.mark.usefixtures("driver")

TOKENS = np.random.default_rng(0).integers(0, TINY.vocabulary, 270).tolist()


def on_the_device(array):
    return ortcore.OrtValue.ortvalue_from_numpy(array, "webgpu")


def test_minilm_is_one_submission_and_a_new_length_builds_no_pipeline(minilm, counts):
    session = open_strictly(minilm, "baseline")
    assert [part.provider for part in session.explain().partitions] == [WEBGPU]
    for call, length in enumerate([5, 5, 5, 5, 2, 3, 9]):
        feed = models.feed("minilm", 1, length)
        feed["attention_mask"][0, 4:] = 0
        counts()
        (y,), cost = session.run(None, feed), counts()
        assert_near(y, run_model(minilm, feed, [NUMPY])[0], tolerance=2e-5)
        if call:
            assert (cost["submissions"], cost["pipelines"]) == (1, 0)
        if call == 3:
            assert cost["uploaded"] == sum(x.nbytes for x in feed.values())
            # For each layer: four matrix multiplications, attention, and two normalizations.
            assert (cost["dispatches"], cost["bind groups"]) == (6 * 7 + 6, 0)


def test_only_outputs_that_the_host_takes_are_read_back(counts):
    feed = {"x": random(1000)}
    session = session_for([make_node("Neg", "x", "y"), make_node("Abs", "x", "z")], feed, "yz")
    for _ in range(2):
        counts()
        (z,) = session.run(["z"], feed)
    assert (counts()["downloaded"], z.tolist()) == (4000, np.abs(feed["x"]).tolist())
    assert session.run(["y"], feed)[0].tolist() == (-feed["x"]).tolist()


def test_bound_values_stay_on_the_device(level, counts):
    x = random(50, 100)
    session = session_for([make_node("Neg", "x", "y")], {"x": x}, level=level)
    binding, value = session.io_binding(), on_the_device(x)
    binding.bind_output("y", "webgpu")
    for _ in range(3):
        binding.bind_ortvalue_input("x", value)
        counts()
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
    cost = counts()
    assert cost["uploaded"] + cost["downloaded"] < 100 and value.device_name() == "webgpu"
    np.testing.assert_array_equal(value.numpy(), -x)


def test_a_value_is_updated_in_place_and_bound_by_its_pointer():
    x = np.arange(7, dtype=np.int8)
    source, target = (
        on_the_device(x),
        ortcore.OrtValue.ortvalue_from_shape_and_type([7], x.dtype, "webgpu"),
    )
    assert not target.numpy().any()
    session = session_for([make_node("Neg", "x", "y")], {"x": x})
    binding = session.io_binding()
    binding.bind_input("x", "webgpu", 0, x.dtype, [7], source.data_ptr())
    binding.bind_ortvalue_output("y", target)
    source.update_inplace(2 * x)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(target.numpy(), -2 * x)
    with pytest.raises(InvalidArgument, match="no other pointers"):
        binding.bind_input("x", "webgpu", 0, x.dtype, [7], x.ctypes.data)


def whole_answer(tokens):
    """ONNX Runtime's outputs by name, from one call."""
    session = decoders.Oracle(chat_model(TINY)).session
    outputs = session.run(None, feed_for(tokens, 0) | TINY.empty_cache(F32))
    return dict(zip(["logits", *TINY.carry], outputs))


@pytest.mark.parametrize(("level", "dtype"), [("baseline", F32), ("device", F16)], ids=str)
def test_decoding_keeps_its_plan_and_grows_its_cache_in_place(counts, level, dtype):
    expected, tolerance, costs = whole_answer(TOKENS), 1e-5 if dtype == F32 else 1e-2, []
    with open_strictly(chat_model(TINY, dtype), level).stateful(TINY.carry) as state:
        logits = state.run(None, feed_for(TOKENS[:5], 0) | TINY.empty_cache(dtype))
        for seen in range(5, len(TOKENS) - 1):
            counts()
            logits += state.run(None, feed_for(TOKENS[: seen + 1], seen))
            costs.append(counts())
        (keys,) = state.run(["present.1.key"], feed_for(TOKENS, len(TOKENS) - 1))
    assert_near(np.concatenate(logits, 1), expected["logits"][:, :-1], dtype, tolerance)
    assert_near(keys, expected["present.1.key"], dtype, tolerance)
    assert sum(cost["plans"] for cost in costs) <= 5
    steady = {
        (c["submissions"], c["pipelines"], c["downloaded"], c["dispatches"]) for c in costs[1:]
    }
    # The logits and the fault flag come back. A layer has 11 dispatches, and 12 in a long context.
    assert steady == {(1, 0, logits[-1].nbytes + 8, each * TINY.layers + 5) for each in (11, 12)}


def test_a_buffer_that_is_bound_to_both_ends_is_the_cache():
    session = open_strictly(chat_model(TINY))
    binding, logits = session.io_binding(), []
    binding.bind_output("logits")
    caches = {name: on_the_device(zeros) for name, zeros in TINY.empty_cache(F32, 9).items()}
    for present, past in TINY.carry.items():
        binding.bind_ortvalue_input(past, caches[past])
        binding.bind_ortvalue_output(present, caches[past])
    for seen, end in zip([0, *range(3, 9)], range(3, 10)):
        for name, array in feed_for(TOKENS[:end], seen).items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        logits.append(binding.get_outputs()[0].numpy())
    expected = whole_answer(TOKENS[:9])
    assert_near(np.concatenate(logits, 1), expected["logits"], tolerance=1e-5)
    for present, past in TINY.carry.items():
        assert_near(caches[past].numpy(), expected[present], tolerance=1e-5)


@pytest.mark.parametrize(
    ("form", "left_out"), [("spelled", ""), ("half", ""), ("spelled", "Softmax")]
)
def test_caches_that_are_concatenated(form, left_out):
    model = decoders.decoder(form, layers=1)
    session = open_session(model, [provider(exclude_ops=left_out), NUMPY])
    with session.stateful(decoders.carry(1)) as state:
        logits = state.run(None, decoders.feed_for(session, TOKENS[:3]))
        for seen in range(3, 12):
            logits += state.run(None, decoders.feed_for(session, TOKENS[: seen + 1], seen))
    expected = decoders.Oracle(model).output(TOKENS[:12])
    assert_near(np.concatenate(logits, 1), expected, tolerance=2e-3 if form == "half" else 1e-5)


def test_named_nodes_are_left_to_the_cpu():
    nodes = [make_node("Exp", "x", "e", name="first"), make_node("Neg", "e", "y", name="second")]
    model = make_model(nodes, {"x": random(3)})
    session = open_session(model, [provider(forceCpuNodeNames="other\nsecond"), NUMPY])
    assert [part.provider for part in session.explain().partitions] == [WEBGPU, NUMPY]
    assert_near(session.run(None, {"x": random(3)})[0], -np.exp(random(3)))
