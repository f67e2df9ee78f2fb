"""`stateful` and generation on three real nodes, of which two can hold a small decoder."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from onnx.helper import make_node

import ortcore
from ortcore import custom_op, errors
from ortcore.cluster import ClusterOptions, InferenceSession
from ortcore_cluster import dispatch
from ortcore_cluster.wiring import Wiring
from tests.frontends.cluster.helpers import NUMPY, eventually, live_actors, node_settings, running
from tests.frontends.cluster.operators import options_with, wait_for
from tests.frontends.decoders import KINDS, VOCABULARY, Oracle, carry, decoder, feed_for

LAYERS = 4
CARRY, MODEL = carry(LAYERS), decoder("spelled", LAYERS)
TOKENS = np.random.default_rng(0).integers(10, VOCABULARY, 500).tolist()
# A call whose first token is one of these does that in the last stage, or in the first.
FAILS, WAITS, RELEASES = 1, 2, 3


@pytest.fixture(scope="module", autouse=True)
def cluster():
    node = {"cpus": 1, "env": node_settings(budget=330_000)}
    with running(a=node, b=node, c=node) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL)


def with_cues(model, folder):
    """The model with an operator after its first node and after its last, and their options.

    The last one also reads the shape of a cache that the first stage keeps.
    """

    @custom_op("test")
    def Cue(x, tokens, mask, shape, *, last):
        assert shape[2] + tokens.shape[1] == mask.shape[1]
        if last and tokens[0, 0] == FAILS:
            raise ValueError("on cue")
        if last and tokens[0, 0] == WAITS:
            Path(folder, "waiting").touch()
            wait_for(Path(folder, "released"))
        if not last and tokens[0, 0] == RELEASES:
            Path(folder, "released").touch()
        return x

    model = copy.deepcopy(model)
    embedding = next(node for node in model.graph.node if node.input[1:] == ["input_ids"])
    for last, node in enumerate([embedding, model.graph.node[-1]]):
        name, node.output[0] = node.output[0], f"cue{last}"
        operands = f"cue{last}", "input_ids", "attention_mask", f"shape{last}"
        after = [*model.graph.node].index(node) + 1
        model.graph.node.insert(after, make_node("Cue", operands, [name], domain="test", last=last))
        past = f"past_key_values.0.{KINDS[last]}"
        model.graph.node.insert(after, make_node("Shape", [past], [f"shape{last}"]))
    model.opset_import.add(domain="test", version=1)
    return model, options_with(Cue)


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cues")


@pytest.fixture(scope="class")
def session(folder):
    model, options = with_cues(MODEL, folder)
    with InferenceSession(model, [NUMPY], sess_options=options) as session:
        assert len(session.explain().stages) == 2
        yield session


def states_held(session):
    def count(worker):
        return sum(len(stage._states) for stage in worker._states.values())

    (pipeline,) = session._fleet.pipelines
    return ray.get([worker.actor.__ray_call__.remote(count) for worker in pipeline.workers])


class TestTwoStages:
    @pytest.fixture
    def step(self, session, oracle):
        def step(state, tokens, seen):
            (logits,) = state.run(None, feed_for(session, tokens, seen))
            np.testing.assert_allclose(logits, oracle.output(tokens)[:, seen:], atol=2e-4)

        return step

    def test_the_bytes_for_a_token_do_not_grow_with_the_context(self, session, step, monkeypatch):
        sizes, send_each, fetch = [], Wiring.send_each, dispatch.fetch

        def sending(wiring, actors, feeds, turns):
            sizes.append(len(pickle.dumps(feeds)))
            return send_each(wiring, actors, feeds, turns)

        def fetching(*arguments):
            sizes.append(len(pickle.dumps((reply := fetch(*arguments)).results)))
            return reply

        monkeypatch.setattr(Wiring, "send_each", sending)
        monkeypatch.setattr(dispatch, "fetch", fetching)
        found = []
        with session.stateful(CARRY) as state:
            for seen, length in ((0, 260), (261, 499)):
                state.advance(feed_for(session, TOKENS[:length], seen))
                sizes.clear()
                step(state, TOKENS[: length + 1], length)
                found.append((sum(sizes), [hop.bytes for hop in session.explain().transfers]))
            assert state._sequence.residence.measured == {"present.0.value"}
        assert found[0] == found[1]

    def test_a_carried_output_can_be_read_and_replaced(self, session, step, oracle):
        with session.stateful(CARRY) as state:
            step(state, TOKENS[:3], 0)
            cache = state.run([*CARRY], feed_for(session, TOKENS[:5], 3))
            for name, value in zip(CARRY, cache):
                np.testing.assert_allclose(value, oracle.output(TOKENS[:5], name), atol=2e-4)
            step(state, TOKENS[:9], 5)
            state.advance(feed_for(session, TOKENS[:7], 5) | dict(zip(CARRY.values(), cache)))
            step(state, TOKENS[:8], 7)

    def test_a_failure_in_the_last_stage_leaves_the_first_as_it_was(self, session, step):
        with session.stateful(CARRY) as state:
            for seen in (0, 2):
                with pytest.raises(errors.InvalidArgument, match="on cue"):
                    state.run(None, feed_for(session, [*TOKENS[:seen], FAILS, 9, 9], seen))
                step(state, TOKENS[: seen + 2], seen)

    def test_an_interrupted_call_leaves_the_state_as_it_was(self, session, step, monkeypatch):
        def interrupt(*_):
            raise KeyboardInterrupt

        with session.stateful(CARRY) as state:
            step(state, TOKENS[:2], 0)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(dispatch.Dispatcher, "_step", interrupt)
                state.run(None, feed_for(session, TOKENS[:6], 2))
            step(state, TOKENS[:3], 2)
            step(state, TOKENS[:4], 3)

    def test_one_sequence_enters_while_another_is_in_the_last_stage(self, session, step, folder):
        def sequence(first):
            with session.stateful(CARRY) as state:
                step(state, [first], 0)
                step(state, [first, 9], 1)

        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(sequence, WAITS)
            wait_for(folder / "waiting")
            sequence(RELEASES)
            waiting.result()

    def test_closing_or_dropping_a_state_frees_it(self, session, step):
        closed, dropped = session.stateful(CARRY), session.stateful(CARRY)
        step(closed, TOKENS[:2], 0)
        step(dropped, TOKENS[:2], 0)
        eventually(lambda: states_held(session) == [2, 2])
        closed.close()
        eventually(lambda: states_held(session) == [1, 1])
        del dropped
        gc.collect()
        eventually(lambda: states_held(session) == [0, 0])

    def test_a_lost_stage_fails_its_sequences_and_new_ones_work(self, session, step):
        first, second = session.stateful(CARRY), session.stateful(CARRY)
        step(first, TOKENS[:2], 0)
        step(second, TOKENS[:2], 0)
        psutil.Process(live_actors()[0]["Pid"]).kill()
        for state in (first, second, first):
            with pytest.raises(errors.StateLost, match=r"a stage of the replica on .* was lost"):
                step(state, TOKENS[:3], 2)
        with pytest.raises(errors.InvalidArgument, match="on cue"):
            first.run(None, feed_for(session, [FAILS]))
        with pytest.raises(errors.StateLost):
            step(first, TOKENS[:3], 2)
        for state in (session.stateful(CARRY), first):
            step(state, TOKENS[:4], 0)
            step(state, TOKENS[:5], 4)


def test_generation_goes_on_when_a_node_dies_and_a_spare_takes_over(cluster, tmp_path):
    pytest.importorskip("jinja2", reason="the `text` extra is not installed")
    from tests.frontends.generate.folders import chat_tokens, model_folder

    model = decoder("builder", LAYERS)
    options = {"providers": [NUMPY], "max_tokens": 24, "cluster_options": ClusterOptions()}
    generation = ortcore.generate(model_folder(tmp_path, model), "Why?", **options)
    next(generation)
    assert len(generation.tokens) < 20
    used = {actor["Address"]["NodeID"] for actor in live_actors()}
    next(node for node in cluster.nodes[1:] if node.id in used).kill()
    list(generation)
    assert generation.tokens == Oracle(model).greedy(chat_tokens("Why?"), 24)
    assert not live_actors()
