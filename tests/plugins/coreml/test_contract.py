import pytest

from ortcore.testing.contract import ProviderContract
from tests.plugins.coreml.mac import NAME

pytestmark = pytest.mark.usefixtures("mac")


class TestRanges(ProviderContract):
    provider = (NAME, {"EnableOnSubgraphs": "1"})


class TestSpecializedHalves(ProviderContract):
    provider = (NAME, {"dynamic_shapes": "specialize", "precision": "FP16"})
    tolerance = 5e-3
