import pytest

from ortcore import InvalidArgument
from ortcore.testing.contract import ProviderContract
from tests.core import fakes


class TestNumPy(ProviderContract):
    provider = fakes.NUMPY


class TestSecondDevice(ProviderContract):
    provider = fakes.SecondDevice


class TestFixedShapes(ProviderContract):
    provider = fakes.FixedShapes


class TestOneOperator(ProviderContract):
    provider = fakes.fake(ops={"Relu"})


class TestInPlace(ProviderContract):
    provider = fakes.InPlace


class TestInPlaceAmongOthers(ProviderContract):
    provider = (fakes.InPlace, {"exclude_ops": "Relu,Gather"})


class ReusesItsOutput(fakes.Fake):
    buffer = None

    def execute(self, inner, inputs, run):
        (result,) = inner(inputs, run)
        self.buffer = result if self.buffer is None else self.buffer
        self.buffer[...] = result
        return [self.buffer]


class SlightlyWrong(fakes.Fake):
    def execute(self, inner, inputs, run):
        return [array * 1.001 for array in inner(inputs, run)]


class FillsWhatFits(fakes.Fake):
    def compile(self, part, context):
        self.outputs = [value.name for value in part.graph.outputs]
        return super().compile(part, context)

    def execute(self, inner, inputs, run):
        results = dict(zip(self.outputs, inner(inputs, run)))
        for name, buffer in run.buffers.items():
            if buffer.shape == results[name].shape:
                buffer[...] = results[name]
        return list(results.values())


class SpoilsItsState(fakes.Fake):
    def execute(self, inner, inputs, run):
        try:
            return inner(inputs, run)
        except InvalidArgument:
            inputs[1][...] = 0
            raise


@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (ReusesItsOutput, ProviderContract.test_outputs_belong_to_the_caller),
        (SlightlyWrong, ProviderContract.test_shapes_may_change_between_calls),
        (FillsWhatFits, ProviderContract.test_no_buffer_is_written_unless_all_fit),
        (SpoilsItsState, ProviderContract.test_a_failed_call_leaves_the_state_as_it_was),
    ],
)
def test_the_contract_catches_a_faulty_provider(faulty, check):
    with pytest.raises(AssertionError):
        check(type("Suite", (ProviderContract,), {"provider": faulty})())
