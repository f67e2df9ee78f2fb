"""`session.stateful`, beyond what the contract suite asks of every provider."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore import EPFail, Fail, FallbackWarning, InferenceSession, InvalidArgument, OrtValue
from ortcore.plugin import Declined
from tests.core.api.support import NUMPY, X, parse
from tests.core.fakes import FullDevice, InPlace, SecondDevice, count, fake

GROWING = parse("""g (float[n, 4] x, float[m, 4] past) => (float[4] total, float[k, 4] present) {
    present = Concat <axis = 0> (past, x)
    total = ReduceSum <keepdims = 0, axes = [0]> (present) }""", opset=11)  # fmt: skip
CARRY = {"present": "past"}
EMPTY = X[:0]


def started(providers):
    session = InferenceSession(GROWING, providers=providers)
    state = session.stateful(CARRY)
    state.run(None, {"x": X, "past": EMPTY})
    return session, state


def test_carried_outputs_are_returned_only_when_named():
    _, state = started([NUMPY])
    assert_array_equal(state.run(None, {"x": X}), [2 * X.sum(0)])
    present, total = state.run(["present", "total"], {"x": X})
    assert_array_equal(present, np.r_[X, X, X])
    assert_array_equal(total, 3 * X.sum(0))


def test_a_fed_input_replaces_the_carried_one():
    _, state = started([NUMPY])
    state.run(None, {"x": X, "past": -X[:1]})
    assert_array_equal(state.run(["present"], {"x": EMPTY})[0], np.r_[-X[:1], X])


def test_the_first_call_must_feed_the_carried_inputs():
    with pytest.raises(InvalidArgument, match=r"Required inputs \(\['past'\]\)"):
        InferenceSession(GROWING, providers=[NUMPY]).stateful(CARRY).run(None, {"x": X})


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"past": "present"}, "Invalid output name: past"),
        ({"y": "z"}, "Invalid input name: z"),
        ({"y": "x", "w": "x"}, "Both 'y' and 'w'"),
        ({"n": "x"}, r"tensor\(int64\).*tensor\(float\)"),
    ],
)
def test_a_carry_that_cannot_work_is_refused(carry, message):
    model = parse("""g (float[2] x) => (float[2] y, float[2] w, int64[1] n) {
        y = Neg(x) w = Abs(x) n = Shape(x) }""")
    with pytest.raises(InvalidArgument, match=message):
        InferenceSession(model, providers=[NUMPY]).stateful(carry)


def test_a_carried_value_is_checked_as_any_input_is():
    model = parse("g (float[2] x) => (float[4] y) { y = Concat <axis = 0> (x, x) }")
    state = InferenceSession(model, providers=[NUMPY]).stateful({"y": "x"})
    assert state.run(None, {"x": X[0, :2]}) == []
    with pytest.raises(InvalidArgument, match="invalid dimensions for input: x"):
        state.run(None, {})


@pytest.mark.parametrize("place", ["cpu", "fake"])
def test_the_state_shares_nothing_with_what_the_caller_holds(install, place):
    model = parse("""g (float[3, 4] x, float[3, 4] a, float[3, 4] b) =>
        (float[3, 4] y, float[3, 4] old, float[3, 4] next_a, float[3, 4] next_b) {
        y = Neg(x) old = Add(a, b) next_a = Identity(x) next_b = Identity(y) }""")
    providers = [NUMPY] if place == "cpu" else [install(fake(FullDevice))]
    state = InferenceSession(model, providers=providers).stateful({"next_a": "a", "next_b": "b"})
    x = OrtValue.ortvalue_from_numpy(X.copy(), place)
    y, _ = state.run(None, {"x": x, "a": X, "b": X})
    x.update_inplace(X + 1)
    y[...] = 7
    assert_array_equal(state.run(["old"], {"x": X})[0], 0 * X)


def test_sequences_and_strings_are_carried():
    model = parse("""g (seq(float[4]) rows, float[4] x, string[1] text) =>
        (seq(float[4]) more, string[1] twice) {
        more = SequenceInsert(rows, x) twice = StringConcat(text, text) }""")
    state = InferenceSession(model, providers=[NUMPY]).stateful({"more": "rows", "twice": "text"})
    x = X[0].copy()
    state.run(None, {"rows": [], "x": x, "text": ["a"]})
    x[...] = X[1]
    more, twice = state.run(["more", "twice"], {"x": x})
    assert_array_equal(more, X[:2])
    assert twice.tolist() == ["aaaa"]


def test_the_state_stays_on_its_device():
    device = fake(SecondDevice)
    _, state = started([device, NUMPY])
    device.events.clear()
    for calls in (2, 3):
        assert_array_equal(state.run(None, {"x": X})[0], calls * X.sum(0))
    copies = [event for event in device.events if event[0] != "call"]
    assert copies == [("upload", (3, 4)), ("download", (4,))] * 2


def test_a_provider_may_append_in_place():
    provider = fake(InPlace)
    _, state = started([provider])
    for row in X:
        state.run(None, {"x": row[None]})
    assert count(provider, "appended") == 3
    assert_array_equal(state.run(["present"], {"x": EMPTY})[0], np.r_[X, X])


def test_a_call_that_is_declined_after_appending_is_computed_from_the_old_state():
    class DeclinesLate(InPlace):
        def compile(self, part, context):
            inner = super().compile(part, context)

            class Executable(type(inner)):
                def __call__(self, inputs, run):
                    outputs = super().__call__(inputs, run)
                    if (inputs[0] > 100).any():
                        raise Declined("a value is over 100")
                    return outputs

            inner.__class__ = Executable
            return inner

    _, state = started([fake(DeclinesLate), NUMPY])
    with pytest.warns(FallbackWarning, match="over 100"):
        state.run(None, {"x": X[:1] + 200})
    assert_array_equal(state.run(["present"], {"x": X})[0], np.r_[X, X[:1] + 200, X])


def test_the_state_follows_its_session_to_other_providers():
    session, state = started([fake(SecondDevice), NUMPY])
    session.set_providers([NUMPY])
    gc.collect()
    assert_array_equal(state.run(["present"], {"x": X})[0], np.r_[X, X])


def test_the_state_survives_a_failed_device():
    class Failing(SecondDevice):
        def execute(self, inner, inputs, run):
            if count(self, "call") > 1:
                raise EPFail("the device is lost")
            return super().execute(inner, inputs, run)

    _, state = started([fake(Failing)])
    with pytest.warns(FallbackWarning, match="device is lost"):
        assert_array_equal(state.run(["present"], {"x": X})[0], np.r_[X, X])


def test_closing_releases_the_values():
    _, state = started([NUMPY])
    with state:
        held = weakref.ref(state._values["past"])
    assert held() is None
    with pytest.raises(Fail, match="closed"):
        state.run(None, {"x": X})
