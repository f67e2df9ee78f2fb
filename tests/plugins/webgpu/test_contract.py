import pytest

from ortcore.testing.contract import ProviderContract
from tests.plugins.webgpu.support import provider

pytestmark = pytest.mark.usefixtures("driver")


class TestWithAllFeatures(ProviderContract):
    provider = provider("device")


class TestAtTheBaseline(ProviderContract):
    provider = provider("baseline")
