"""Plans that serve many lengths, and caches that grow in place."""

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from benchmarks.gpu.chat_model import TINY, chat_model, feed_for
from ortcore.errors import InvalidArgument
from ortcore.testing import make_model, open_session
from ortcore_cuda.planning.plan import Plan
from tests.frontends import decoders
from tests.plugins.cuda.support import CUDA, F16, F32, NUMPY, assert_near, launches, random

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS = np.random.default_rng(0).integers(0, TINY.vocabulary, 305).tolist()
GRAPHS = {"enable_cuda_graph": True}


@pytest.fixture
def plans(monkeypatch):
    """Those that have been made."""
    made, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda plan, *given: made.append(make(plan, *given)))
    return made


def on_the_gpu(model, **options):
    session = open_session(model, [(CUDA, options)], strict=True)
    assert [part.provider for part in session.explain().partitions] == [CUDA]
    return session


def whole_answer(tokens):
    """ONNX Runtime's outputs by name, from one call."""
    session = decoders.Oracle(chat_model(TINY)).session
    outputs = session.run(None, feed_for(tokens, 0) | TINY.empty_cache(F32))
    return dict(zip(["logits", *TINY.carry], outputs))


def test_300_tokens_take_a_handful_of_plans_and_no_copy_of_the_cache(gpu, plans):
    expected, calls = whole_answer(TOKENS), []
    with on_the_gpu(chat_model(TINY)).stateful(TINY.carry) as state:
        logits = state.run(None, feed_for(TOKENS[:5], 0) | TINY.empty_cache(F32))
        for seen in range(5, 305):
            calls.append(gpu and gpu.counts())
            logits += state.run(None, feed_for(TOKENS[: seen + 1], seen))
        (keys,) = state.run(["present.1.key"], feed_for([*TOKENS, 0], 305))
    assert_near(np.concatenate(logits, 1), expected["logits"], tolerance=1e-5)
    assert_near(keys[:, :, :305], expected["present.1.key"], tolerance=1e-5)
    assert len(plans) == 5
    if gpu:
        # The generated kernels are one for the mask's sum, and each layer's activation.
        assert {(call["elementwise"], call["cupy"], call["device copy"]) for call in calls[1:]} == {
            (1 + TINY.layers, 0, 0)
        }
        assert calls[-1]["merge_parts"] == calls[-1]["append_heads"] == TINY.layers


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_one_graph_serves_every_length_and_conversation(gpu, plans, dtype):
    session, expected = on_the_gpu(chat_model(TINY, dtype), **GRAPHS), whole_answer(TOKENS[:14])
    states = [session.stateful(TINY.carry) for _ in range(2)]
    first = feed_for(TOKENS[:3], 0) | TINY.empty_cache(dtype)
    logits = [state.run(None, first) for state in states]
    for seen in range(3, 14):
        for state, own in zip(states, logits):
            own += state.run(None, feed_for(TOKENS[: seen + 1], seen))
    for own in logits:
        tolerance = 1e-5 if dtype == F32 else 1e-2
        assert_near(np.concatenate(own, 1), expected["logits"], dtype, tolerance)
    assert len(plans) == 4
    if gpu:
        counts = gpu.counts()
        assert (counts["capture"], counts["graph"]) == (1, 2 * 8)


def test_a_full_room_is_copied_to_a_larger_one(gpu, monkeypatch):
    monkeypatch.setattr("ortcore.kit.tracing.caches._FIRST_POSITIONS", 4)
    copies = []
    with on_the_gpu(chat_model(TINY), **GRAPHS).stateful(TINY.carry) as state:
        logits = state.run(None, feed_for(TOKENS[:2], 0) | TINY.empty_cache(F32))
        for seen in range(2, 26):
            logits += state.run(None, feed_for(TOKENS[: seen + 1], seen))
            copies += [seen] * bool(gpu and gpu.counts()["elementwise"] > 2 * (1 + TINY.layers))
    assert_near(np.concatenate(logits, 1), whole_answer(TOKENS[:26])["logits"], tolerance=1e-5)
    assert gpu is None or copies == [4, 6, 8, 12, 16, 24]


def test_a_padded_batch_grows_in_place_and_a_failed_call_changes_nothing(gpu):
    model = chat_model(TINY)
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    states = [s.stateful(TINY.carry) for s in (on_the_gpu(model), open_session(model, [NUMPY]))]
    feed = {"input_ids": np.reshape(TOKENS[:8], (2, 4)), "attention_mask": mask}
    feed |= TINY.empty_cache(F32, batch=2)
    for step in range(6):
        actual, expected = (state.run(["logits", "present.1.value"], feed) for state in states)
        for y, want in zip(actual, expected):
            assert_near(y, want, tolerance=1e-5)
        assert not (gpu and launches(gpu)["elementwise"] > 1 + TINY.layers and step)
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        # This would overwrite the first position, were its token good.
        bad = {
            "input_ids": np.array([[1], [10**6]]),
            "attention_mask": mask * np.eye(1, 5 + step, dtype=int),
        }
        with pytest.raises(InvalidArgument, match="out of range"):
            states[0].run(None, bad)
        gpu and gpu.counts()
        feed = {"input_ids": np.reshape(TOKENS[step:][:2], (2, 1)), "attention_mask": mask}


def shared_binding(session, room):
    binding, caches = session.io_binding(), {}
    binding.bind_output("logits")
    for present, past in TINY.carry.items():
        zeros = TINY.empty_cache(F32, room)[past]
        caches[present] = ortcore.OrtValue.ortvalue_from_numpy(zeros, "cuda")
        binding.bind_ortvalue_input(past, caches[present])
        binding.bind_ortvalue_output(present, caches[present])

    def run(tokens, seen):
        for name, array in feed_for(tokens, seen).items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run, binding, caches


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["launches", "graphs"])
def test_a_buffer_that_is_bound_to_both_ends_is_the_cache(gpu, plans, options):
    run, _, caches = shared_binding(on_the_gpu(chat_model(TINY), **options), 20)
    logits = [run(TOKENS[:3], 0)]
    logits += [run(TOKENS[: seen + 1], seen) for seen in range(3, 20)]
    expected = whole_answer(TOKENS[:20])
    assert gpu is None or not gpu.counts()["cupy"]
    assert_near(np.concatenate(logits, 1), expected["logits"], tolerance=1e-5)
    for name, cache in caches.items():
        assert_near(cache.numpy(), expected[name], tolerance=1e-5)
    assert len(plans) <= 5


def test_a_call_that_cannot_succeed_leaves_the_bound_caches_alone():
    run, binding, caches = shared_binding(on_the_gpu(chat_model(TINY)), 4)
    with pytest.raises(RuntimeError, match="out of range"):
        run([1, 10**6], 0)
    with pytest.raises(RuntimeError, match="bound to a buffer of shape"):
        run(TOKENS[:5], 0)
    wrong = ortcore.OrtValue.ortvalue_from_numpy(np.zeros(3, F32), "cuda")
    binding.bind_ortvalue_output("logits", wrong)
    with pytest.raises(RuntimeError, match="bound to a buffer of shape"):
        run(TOKENS[:2], 0)
    assert not any(cache.numpy().any() for cache in caches.values())


@pytest.mark.parametrize("form", ["spelled", "half", "merged"])
def test_caches_that_are_concatenated_reuse_their_plans(plans, form):
    model = decoders.decoder(form, layers=1)
    session, oracle = open_session(model, [(CUDA, GRAPHS)], strict=True), decoders.Oracle(model)
    with session.stateful(decoders.carry(1)) as state:
        logits = state.run(None, decoders.feed_for(session, TOKENS[:3]))
        for seen in range(3, 20):
            logits += state.run(None, decoders.feed_for(session, TOKENS[: seen + 1], seen))
    tolerance = 2e-3 if form == "half" else 1e-5
    assert_near(np.concatenate(logits, 1), oracle.output(TOKENS[:20]), tolerance=tolerance)
    assert len(plans) <= 5


def test_concatenated_heads_are_neither_copied_nor_repeated(gpu, plans):
    """As optimum exports grouped queries."""
    nodes = []
    for name in "kv":
        nodes += [
            make_node("Concat", [f"past_{name}", name], [f"all_{name}"], axis=-2),
            make_node("Unsqueeze", [f"all_{name}", "two"], [f"spaced_{name}"]),
            make_node("Expand", [f"spaced_{name}", "thrice"], [f"repeated_{name}"]),
            make_node("Reshape", [f"repeated_{name}", "heads"], [f"heads_{name}"]),
        ]
    nodes += [
        make_node("Transpose", ["heads_k"], ["kt"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "kt"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "heads_v"], ["y"]),
    ]
    inputs = dict.fromkeys(["q", "k", "v", "past_k", "past_v"], (F32, [1, None, None, 8]))
    constants = {"two": [2], "thrice": [1, 1, 3, 1, 1], "heads": [1, 6, -1, 8]}
    model, carry = (
        make_model(nodes, inputs, ["y", "all_k", "all_v"], constants),
        {"all_k": "past_k", "all_v": "past_v"},
    )
    states = [s.stateful(carry) for s in (on_the_gpu(model), open_session(model, [NUMPY]))]
    feed = dict.fromkeys(carry.values(), random(1, 2, 3, 8))
    for step in range(9):
        q, k, v = np.split(random(1, 10, 1, 8, seed=step), [6, 8], 1)
        actual, expected = (state.run(None, {"q": q, "k": k, "v": v, **feed}) for state in states)
        assert_near(*actual, *expected)
        assert gpu is None or launches(gpu) == {"attention": 1, "elementwise": 4 if feed else 2}
        feed = {}
    assert len(plans) <= 4


def sequence_model():
    """Matrix multiplications, shape arithmetic and a mask, all of which depend on the length."""
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "one"], ["n"]),
        make_node("Range", ["zero", "n", "one"], ["positions"]),
        make_node("Sub", ["n", "positions"], ["left"]),
        make_node("Gather", ["table", "left"], ["embedded"]),
        make_node("Add", ["x", "embedded"], ["sum"]),
        make_node("MatMul", ["sum", "w"], ["projected"]),
        make_node("Transpose", ["projected"], ["k"], perm=[0, 2, 1]),
        make_node("MatMul", ["projected", "k"], ["square"]),
        make_node("LogSoftmax", ["square"], ["y"]),
        make_node("Mul", ["shape", "shape"], ["squares"]),
        make_node("Slice", ["projected", "last", "end", "axis"], ["final"]),
    ]
    constants = {"zero": 0, "one": 1, "table": random(200, 8), "w": random(8, 8) / 4}
    constants |= {"last": [-1], "end": [2**63 - 1], "axis": [1]}
    return make_model(nodes, {"x": (F32, [None, None, 8])}, ["y", "squares", "final"], constants)


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["launches", "graphs"])
def test_a_plan_for_many_lengths_gives_the_bits_of_one_for_each(plans, options):
    model, lengths = sequence_model(), [4, 5, 6, 7, 40, 9, 1, 0, 8, 12, 12, 12, 12, 9, 9, 9]
    session = on_the_gpu(model, **options)
    outputs = [session.run(None, {"x": random(2, n, 8)}) for n in lengths]
    assert len(plans) <= 6
    for n, actual in zip(lengths, outputs):
        for y, want in zip(actual, on_the_gpu(model).run(None, {"x": random(2, n, 8)})):
            np.testing.assert_array_equal(y, want, strict=True)


def test_a_plan_for_many_lengths_yields_to_a_memory_limit(machine):
    session = on_the_gpu(sequence_model(), gpu_mem_limit=40_000)
    reference = open_session(sequence_model(), [NUMPY])
    for n in range(2, 8):
        feed = {"x": random(2, n, 8)}
        assert_near(session.run(None, feed)[0], reference.run(None, feed)[0], tolerance=1e-5)


def test_a_length_that_cublaslt_refuses_gets_a_plan_of_its_own(machine):
    session, reference = on_the_gpu(sequence_model()), open_session(sequence_model(), [NUMPY])
    for n in (2, 3, 4, 5):
        session.run(None, {"x": random(2, n, 8)})
    machine.failing["cublasLtMatmulAlgoGetHeuristic"] = lambda *arguments: "NOT_SUPPORTED"
    feed = {"x": random(2, 6, 8)}
    with pytest.warns(ortcore.errors.FallbackWarning, match="cuBLASLt cannot"):
        assert_near(session.run(None, feed)[0], reference.run(None, feed)[0], tolerance=1e-5)
    machine.failing.clear()
    machine.counts()
    session.run(None, {"x": random(2, 7, 8)})
    assert machine.counts()["matmul (cuBLASLt)"] == 2


def test_masks_and_positions_stay_in_the_graph(gpu):
    nodes = [
        make_node("CumSum", ["counts", "one"], ["positions"], exclusive=1, reverse=1),
        make_node("Trilu", ["positions"], ["lower"], upper=0),
        make_node("ScatterND", ["lower", "twice", "counts"], ["y"]),
    ]
    constants = {"one": 1, "twice": [[1], [1]]}
    model = make_model(nodes, {"counts": (np.int64, [2, None])}, ["positions", "y"], constants)
    session, reference = on_the_gpu(model, **GRAPHS), open_session(model, [NUMPY])
    for length in range(62, 68):
        feed = {"counts": np.random.default_rng(length).integers(-9, 9, (2, length))}
        gpu and gpu.counts()
        np.testing.assert_array_equal(session.run(None, feed), reference.run(None, feed))
    assert gpu is None or launches(gpu).keys() == {"graph", "device copy"}
