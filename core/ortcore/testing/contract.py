"""The tests that every provider must pass. Subclass `ProviderContract` in a pytest module."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.api.values import OrtValue
from ortcore.contract.errors import InvalidArgument, InvalidGraph, OrtcoreError
from ortcore.contract.options import options_as_strings, parse_options
from ortcore.contract.provider import Claim, Provider, Refusal
from ortcore.contract.types import Array
from ortcore.graph.flat import digest
from ortcore.graph.model import load
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.selection import ProviderRequest, requests_from, start
from ortcore.planning.settings import Settings
from ortcore.testing.compare import assert_close
from ortcore.testing.models import make_model, open_session
from ortcore.testing.refusals import fallbacks_checked

_WIDTH = 8


def _random(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


class ProviderContract:
    """A provider may refuse or decline most of what is tried here, but never answer wrongly.

    It must take at least one node of the example: MatMul, Add, Relu, Mul and Softmax. If it has
    none of those, override `example` and `expected`.
    """

    # An entry of a `providers` list: a name or a class, alone or with its options.
    provider: ClassVar[Any]
    # Relative and absolute.
    tolerance: ClassVar[float] = 1e-5

    def example(self) -> tuple[list[onnx.NodeProto], dict[str, Array]]:
        """Nodes from "x" to "y", both float32 of shape [rows, 8], and their constants."""
        nodes = [
            make_node("MatMul", ["x", "weight"], ["product"]),
            make_node("Add", ["product", "bias"], ["sum"]),
            make_node("Relu", ["sum"], ["positive"]),
            make_node("Mul", ["positive", "x"], ["gated"]),
            make_node("Softmax", ["gated"], ["y"]),
        ]
        return nodes, {"weight": _random(_WIDTH, _WIDTH, seed=1), "bias": _random(_WIDTH, seed=2)}

    def expected(self, x: Array) -> Array:
        """The example's output, computed from a float64 `x`."""
        _, constants = self.example()
        scores = np.exp(np.maximum(x @ constants["weight"] + constants["bias"], 0) * x)
        return scores / scores.sum(-1, keepdims=True)

    def _request(self) -> ProviderRequest:
        return requests_from([self.provider], environment=False)[0]

    def _open(self, model: onnx.ModelProto, **options: Any) -> Any:
        name, given, kind = self._request()
        session = open_session(model, [(kind or name, {**given, **options})])
        assert session.get_providers()[0] == name
        return session

    def _model(self, rows: int | str = "rows", outputs: Sequence[str] = ("y",)) -> onnx.ModelProto:
        nodes, constants = self.example()
        return make_model(nodes, {"x": (np.float32, [rows, _WIDTH])}, outputs, constants)

    def _check(self, actual: Array, x: Array) -> None:
        with np.errstate(all="ignore"):
            expected = self.expected(x.astype(np.float64)).astype(np.float32)
        assert_close(actual, expected, self.tolerance, self.tolerance)

    def _taken(self, session: Any) -> list[str]:
        """The operators that the provider runs."""
        parts = session.explain().partitions
        return [n.op_type for p in parts if p.provider == self._request().name for n in p.nodes]

    @pytest.fixture(autouse=True)
    def _no_fallback_hides_a_bug(self) -> Iterator[None]:
        with fallbacks_checked():
            yield

    @pytest.fixture
    def started(self) -> Iterator[Provider]:
        selection = start([self._request()], strict=True)
        yield selection.started[0].provider
        selection.close()

    def test_options_are_frozen_and_survive_their_string_form(self, started: Provider) -> None:
        options = started.options
        with pytest.raises(dataclasses.FrozenInstanceError):
            options.exclude_ops = ()
        assert parse_options(started.Options, options_as_strings(options), started.name) == options

    def test_an_unknown_option_names_the_valid_ones(self) -> None:
        with pytest.raises(InvalidArgument, match=r"no_such_option.*exclude_ops"):
            self._open(self._model(), no_such_option="1")

    def test_claim_answers_for_each_node_and_leaves_the_graph_alone(
        self, started: Provider
    ) -> None:
        nodes, constants = self.example()
        nodes.append(make_node("NoSuchOperator", ["y"], ["z"], domain="test.contract"))
        model = make_model(nodes, {"x": _random(3, _WIDTH)}, ["z"], constants)
        context = make_context(Settings())
        graph = prepare(load(model), Settings(), context).graph
        before = digest(graph)
        replies = list(started.claim(graph, list(graph), context))
        claimed = [node for reply in replies if isinstance(reply, Claim) for node in reply.nodes]
        refusals = [reply for reply in replies if isinstance(reply, Refusal)]
        assert digest(graph) == before
        assert len(claimed) == len(set(claimed))
        assert {*claimed, *(refusal.node for refusal in refusals)} == set(graph)
        assert all(refusal.code and refusal.detail for refusal in refusals)
        assert graph[-1] not in claimed
        with pytest.raises(InvalidGraph, match="NoSuchOperator"):
            self._open(model)

    @pytest.mark.parametrize("rows", [3, "rows"])
    def test_it_computes_the_example_itself(self, rows: int | str) -> None:
        session, x = self._open(self._model(rows)), _random(3, _WIDTH)
        self._check(session.run(None, {"x": x})[0], x)
        assert self._taken(session)
        assert not [d for d in session.explain().declined if d.code in ("call", "compile")]

    def test_shapes_may_change_between_calls(self) -> None:
        session = self._open(self._model())
        for seed, rows in enumerate([2, 1, 7, 0, 2]):
            x = _random(rows, _WIDTH, seed=seed)
            self._check(session.run(None, {"x": x})[0], x)

    def test_inputs_of_any_layout_are_read_and_never_written(self) -> None:
        session, x = self._open(self._model()), _random(4, _WIDTH)
        unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
        layouts = [
            x,
            np.asfortranarray(x),
            x[::-1, ::-1],
            _random(8, 2 * _WIDTH)[::2, ::2],
            np.broadcast_to(x[0], x.shape),
            unaligned,
            x.astype(x.dtype.newbyteorder()),
        ]
        for given in layouts:
            original = given.astype(np.float32)
            self._check(session.run(None, {"x": given})[0], original)
            assert np.array_equal(given, original)

    def test_outputs_belong_to_the_caller(self) -> None:
        _, constants = self.example()
        session = self._open(self._model(outputs=["y", "x", "y", *constants]))
        first, second = _random(3, _WIDTH), _random(3, _WIDTH, seed=1)
        kept = session.run(None, {"x": first})
        for output in session.run(None, {"x": second}):
            output[...] = 7
        kept[2][...] = 7
        self._check(kept[0], first)
        assert np.array_equal(second, _random(3, _WIDTH, seed=1))
        self._check(session.run(None, {"x": second})[0], second)

    def test_an_input_changed_in_place_is_read_again(self) -> None:
        session, x = self._open(self._model()), _random(3, _WIDTH)
        for seed in range(3):
            x[...] = _random(3, _WIDTH, seed=seed)
            self._check(session.run(None, {"x": x})[0], x)

    def _run_bound(self, session: Any, feed: Mapping[str, Array], **buffers: Array) -> None:
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        for name, buffer in buffers.items():
            binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(buffer))
        session.run_with_iobinding(binding)

    @pytest.mark.parametrize("offset", [0, 1, 3], ids=["the input's own", "overlapping", "apart"])
    def test_an_output_goes_to_the_buffer_given_for_it(self, offset: int) -> None:
        session, memory = self._open(self._model()), _random(6, _WIDTH)
        x, y = memory[:3], memory[offset : offset + 3]
        for _ in range(2):
            before = memory.copy()
            self._run_bound(session, {"x": x}, y=y)
            self._check(y, before[:3])
            before[offset : offset + 3] = y
            assert np.array_equal(memory, before)

    def test_no_buffer_is_written_unless_all_fit(self) -> None:
        first = self.example()[0][0].output[0]
        session = self._open(self._model(outputs=list(dict.fromkeys([first, "y"]))))
        x, short = _random(3, _WIDTH), _random(2, _WIDTH, seed=1)
        with pytest.raises(InvalidArgument, match="bound to a buffer"):
            self._run_bound(session, {"x": x}, **{first: x, "y": short})
        assert np.array_equal(x, _random(3, _WIDTH))
        assert np.array_equal(short, _random(2, _WIDTH, seed=1))

    def _open_with_history(self) -> Any:
        """The example, whose "y" is appended to "past" as "present". "picked" is a row of that."""
        nodes, constants = self.example()
        nodes.append(make_node("Concat", ["past", "y"], ["present"], axis=0))
        nodes.append(make_node("Gather", ["present", "row"], ["picked"], name="pick"))
        rows = (np.float32, [None, _WIDTH])
        inputs: dict[str, Any] = {"x": rows, "past": rows, "row": (np.int64, [1])}
        return self._open(make_model(nodes, inputs, ["picked", "present"], constants))

    def test_a_state_grows_from_call_to_call(self) -> None:
        session, x, last = self._open_with_history(), _random(9, _WIDTH), np.array([-1])
        first, second = (session.stateful({"present": "past"}) for _ in range(2))
        for state in (first, second):
            state.run(None, {"x": x[:2], "past": x[:0], "row": last})
        for end in range(3, len(x)):
            (picked,) = first.run(None, {"x": x[end - 1 : end], "row": last})
            self._check(picked, x[end - 1 : end])
            picked[...] = 7
        self._check(second.run(["present"], {"x": x[5:], "row": last})[0], np.r_[x[:2], x[5:]])
        self._check(first.run(["present"], {"x": x[-1:], "row": last})[0], x)

    def test_a_failed_call_leaves_the_state_as_it_was(self) -> None:
        x, good, bad = _random(4, _WIDTH), np.array([0]), np.array([99])
        with self._open_with_history().stateful({"present": "past"}) as state:
            state.run(None, {"x": x[:1], "past": x[:0], "row": good})
            for end in range(2, len(x) + 1):
                for replaced in ({}, {"past": -x}):
                    with pytest.raises(InvalidArgument, match="pick"):
                        state.run(None, {"x": -x[:1], "row": bad, **replaced})
                (present,) = state.run(["present"], {"x": x[end - 1 : end], "row": good})
                self._check(present, x[:end])
                present[...] = 7

    def test_concurrent_calls_get_their_own_answers(self) -> None:
        session = self._open(self._model())

        def call(seed: int) -> None:
            x = _random(2 + seed % 2, _WIDTH, seed=seed)
            self._check(session.run(None, {"x": x})[0], x)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(call, range(40)))

    def test_any_operator_may_be_taken_away(self) -> None:
        if start([self._request()], strict=True).started[0].provider.last_resort:
            pytest.skip("nothing stands behind the last provider")
        x = _random(3, _WIDTH)
        for op_type in dict.fromkeys(node.op_type for node in self.example()[0]):
            session = self._open(self._model(), exclude_ops=op_type)
            self._check(session.run(None, {"x": x})[0], x)
            assert op_type not in self._taken(session)

    def test_every_intermediate_value_may_be_an_output(self) -> None:
        names = [name for node in self.example()[0] for name in node.output]
        model, x = self._model(outputs=names), _random(3, _WIDTH)
        exact = open_session(model, ["NumPyExecutionProvider"]).run(None, {"x": x})
        assert_close(self._open(model).run(None, {"x": x}), exact, self.tolerance, self.tolerance)

    def test_names_are_only_text(self) -> None:
        model, x = self._model(), _random(3, _WIDTH)
        odd = "../a \"b\" 'c' */ {d} %s\n\\ é 0:"
        for node in model.graph.node:
            node.name = odd
            node.input[:] = [odd + name for name in node.input]
            node.output[:] = [odd + name for name in node.output]
        for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
            value.name = odd + value.name
        session = self._open(model)
        self._check(session.run([odd + "y"], {odd + "x": x})[0], x)
        assert self._taken(session)

    def test_it_runs_within_a_loop(self) -> None:
        nodes, constants = self.example()
        scalars: dict[str, Any] = {"step": (np.int64, []), "go": (np.bool_, [])}
        rows = (np.float32, [3, _WIDTH])
        body = make_model(nodes, {**scalars, "x": rows}, {"go": scalars["go"], "y": rows}).graph
        loop = make_node("Loop", ["twice", "", "first"], ["last"], body=body)
        model = make_model([loop], {"first": rows}, None, {**constants, "twice": np.int64(2)})
        x = _random(3, _WIDTH)
        self._check(self._open(model).run(None, {"first": x})[0], self.expected(x))

    def test_values_beyond_a_narrow_type_are_never_wrong(self) -> None:
        nodes = [make_node("Add", ["a", "b"], ["y"])]
        integers = np.array([2**62 + 1, -(2**40) - 1, 2**24 + 1, 3])
        floats = np.array([1e30, np.inf, np.nan, 3], np.float32)
        for a in (integers, floats):
            b = np.ones_like(a)
            (y,) = self._open(make_model(nodes, {"a": a, "b": b})).run(None, {"a": a, "b": b})
            assert_close(y, a + b, self.tolerance, self.tolerance)

    @pytest.mark.parametrize("computed", [False, True])
    def test_a_bad_index_names_the_node_and_spoils_nothing(self, computed: bool) -> None:
        table = _random(5, _WIDTH)
        nodes = [
            *([make_node("Add", ["ids", "ids"], ["rows"])] if computed else []),
            make_node("Gather", ["table", "rows" if computed else "ids"], ["y"], name="lookup"),
        ]
        session = self._open(make_model(nodes, {"ids": (np.int64, [2])}, None, {"table": table}))
        for bad in (5, -6, 2**32):
            with pytest.raises(InvalidArgument, match="lookup"):
                session.run(None, {"ids": np.array([0, bad])})
        ids = np.array([-1, 2])
        (y,) = session.run(None, {"ids": ids})
        assert_close(y, table[2 * ids if computed else ids], self.tolerance, self.tolerance)

    @pytest.mark.parametrize(
        ("op_type", "feed"),
        [
            ("Div", {"a": np.array([4, 2], np.int32), "b": np.array([2, 0], np.int32)}),
            ("Add", {"a": _random(2), "b": _random(3)}),
        ],
    )
    def test_bad_operands_name_the_node(self, op_type: str, feed: Mapping[str, Array]) -> None:
        inputs = {name: (array.dtype, [None]) for name, array in feed.items()}
        model = make_model([make_node(op_type, ["a", "b"], ["y"], name="culprit")], inputs)
        with pytest.raises(OrtcoreError, match="culprit"):
            self._open(model).run(None, feed)
