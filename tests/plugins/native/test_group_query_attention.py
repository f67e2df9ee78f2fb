"""GroupQueryAttention, and the three ways in which its cache goes from call to call."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

from ortcore import OrtValue
from ortcore.testing import make_model, open_session
from tests.plugins.native.support import NUMPY, assert_same_bits, random, run_every_way, session

HEADS, SHARED, SIZE, POSITIONS = 6, 2, 16, 400
ANGLES = random(POSITIONS, SIZE // 2)
CARRY = {"keys": "past_keys", "values": "past_values"}
# A prompt, single tokens across the end of a block, and a second prompt.
STEPS = [126, 1, 1, 1, 1, 140, 1]


def decoder(*more, outputs=("y", *CARRY), **attributes):
    node = make_node(
        "GroupQueryAttention",
        ["qkv", "", "", *CARRY.values(), "last", "total", "cos", "sin"],
        ["y", *CARRY],
        domain="com.microsoft",
        num_heads=HEADS,
        kv_num_heads=SHARED,
        do_rotary=1,
        **attributes,
    )
    inputs = {
        "qkv": (np.float32, [None, None, (HEADS + 2 * SHARED) * SIZE]),
        **dict.fromkeys(CARRY.values(), (np.float32, [None, SHARED, None, None])),
        "last": (np.int32, [None]),
        "total": (np.int32, []),
    }
    tables = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
    return make_model([node, *more], inputs, outputs, tables)


def tokens(count, ends):
    qkv = random(len(ends), count, (HEADS + 2 * SHARED) * SIZE, seed=max(ends))
    return {"qkv": qkv, "last": np.int32(ends) - 1, "total": np.array(max(ends), np.int32)}


def conversation():
    return [tokens(count, [end] * 2) for count, end in zip(STEPS, np.cumsum(STEPS))]


def caches(length=0, batch=2):
    return {name: np.zeros((batch, SHARED, length, SIZE), np.float32) for name in CARRY.values()}


def with_arrays(decode, feeds):
    results, past = [], caches()
    for feed in feeds:
        y, *present = decode.run(["y", *CARRY], feed | past)
        results.append(y)
        past = dict(zip(CARRY.values(), present))
    return results, list(past.values())


class SharedBinding:
    def __init__(self, decode, arrays):
        self.decode, self.binding = decode, decode.io_binding()
        for name in (port.name for port in decode.get_outputs() if port.name not in CARRY):
            self.binding.bind_output(name)
        self.buffers = [OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        for (present, past), buffer in zip(CARRY.items(), self.buffers):
            self.binding.bind_ortvalue_input(past, buffer)
            self.binding.bind_ortvalue_output(present, buffer)

    def run(self, feed):
        for name, array in feed.items():
            self.binding.bind_cpu_input(name, array)
        self.decode.run_with_iobinding(self.binding)
        return self.binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "attributes", [{}, {"local_window_size": 9, "softcap": 2.0, "rotary_interleaved": 1}], ids=str
)
def test_arrays_a_shared_buffer_and_a_state_give_the_same_bits(attributes):
    model, feeds = decoder(**attributes), conversation()
    decode = session(model)
    results, cache = with_arrays(decode, feeds)
    wanted, wanted_cache = with_arrays(open_session(model, [NUMPY]), feeds)
    for found, want in zip([*results, *cache], [*wanted, *wanted_cache]):
        assert_allclose(found, want, atol=3e-6)

    shared = SharedBinding(decode, caches(300))
    assert_same_bits([shared.run(feed)[0] for feed in feeds], results)
    assert_same_bits([buffer.numpy()[:, :, : sum(STEPS)] for buffer in shared.buffers], cache)

    with decode.stateful(CARRY) as state:
        found = [state.run(None, feeds[0] | caches())[0]]
        found += [state.run(None, feed)[0] for feed in feeds[1:-1]]
        assert_same_bits([*found, *state.run(["y", *CARRY], feeds[-1])], [*results, *cache])


@pytest.mark.parametrize(("count", "ends", "past"), [(20, [20, 7], 0), (1, [200, 3], 199)])
def test_batches_may_differ_in_length(count, ends, past):
    feed = tokens(count, ends) | {name: random(2, SHARED, past, SIZE) for name in CARRY.values()}
    wanted = open_session(decoder(), [NUMPY]).run(None, feed)
    for found, want in zip(run_every_way(decoder(), feed), wanted):
        assert_allclose(found, want, atol=3e-6)


def test_a_shared_buffer_is_written_only_where_the_new_tokens_go():
    """A copy would have zeros after the new tokens."""
    shared = SharedBinding(session(decoder()), {n: x + 7 for n, x in caches(30).items()})
    shared.run(tokens(1, [4, 9]))
    for buffer in shared.buffers:
        assert np.argwhere((buffer.numpy() != 7).any((1, 3))).tolist() == [[0, 3], [1, 8]]


@pytest.mark.parametrize("last", [[3, 30], [3, -1], [3, 2**31 - 1], [3], [3, 0]])
def test_wrong_lengths_leave_a_shared_buffer_as_it_was(last):
    shared = SharedBinding(session(decoder()), caches(30))
    with pytest.raises(Exception, match="GroupQueryAttention"):
        shared.run(tokens(2, [4, 4]) | {"last": np.int32(last)})
    assert not any(buffer.numpy().any() for buffer in shared.buffers)


def test_a_position_outside_the_tables_leaves_a_shared_buffer_as_it_was():
    shared = SharedBinding(session(decoder()), caches(2 * POSITIONS))
    with pytest.raises(Exception, match="GroupQueryAttention"):
        shared.run(tokens(1, [4, POSITIONS + 1]))
    assert not any(buffer.numpy().any() for buffer in shared.buffers)


def test_a_past_that_another_node_reads_is_not_overwritten_first():
    model = decoder(make_node("Neg", ["past_keys"], ["old"]), outputs=["old", "y", *CARRY])
    old, *_ = SharedBinding(session(model), caches(8)).run(tokens(3, [3, 3]))
    assert not old.any()


def addresses(state):
    return [array.ctypes.data for array in state._values.values()]


def test_a_state_grows_in_place_and_survives_a_failed_call():
    decode, feeds = session(decoder()), conversation()
    with decode.stateful(CARRY) as state:
        state.run(None, feeds[0] | caches())
        first = addresses(state)
        state.run(None, feeds[1])
        with pytest.raises(Exception, match="GroupQueryAttention"):
            state.run(None, feeds[4])
        found = state.run(["y", *CARRY], feeds[2])
        assert addresses(state) == first
    results, cache = with_arrays(decode, feeds[:3])
    assert_same_bits(found, [results[-1], *cache])


def test_a_state_is_copied_before_a_row_inside_it_is_written():
    with session(decoder()).stateful(CARRY) as state:
        state.run(None, tokens(5, [5, 2]) | caches())
        held = list(state._values.values())
        before = [array.copy() for array in held]
        state.run(None, tokens(1, [6, 3]))
    assert_same_bits(held, before)


def test_a_cache_that_concat_continues_grows_in_place():
    nodes = [make_node("Concat", ["past", "new"], ["present"], axis=2)]
    model = make_model(nodes, dict.fromkeys(["past", "new"], (np.float32, [2, 3, None, 4])))
    whole = random(2, 3, 100, 4)
    with session(model).stateful({"present": "past"}) as state:
        state.run(None, {"past": whole[:, :, :0], "new": whole[:, :, :1]})
        places = set()
        for at in range(1, 100):
            (present,) = state.run(["present"], {"new": whole[:, :, at : at + 1]})
            assert_array_equal(present, whole[:, :, : at + 1])
            places.update(addresses(state))
    assert len(places) == 2
