import pytest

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


@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (ReusesItsOutput, ProviderContract.test_outputs_belong_to_the_caller),
        (SlightlyWrong, ProviderContract.test_shapes_may_change_between_calls),
    ],
)
def test_the_contract_catches_a_faulty_provider(faulty, check):
    with pytest.raises(AssertionError):
        check(type("Suite", (ProviderContract,), {"provider": faulty})())
