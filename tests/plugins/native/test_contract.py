import pytest

from ortcore.testing.contract import ProviderContract
from tests.plugins.native.support import NATIVE


class TestGuarded(ProviderContract):
    provider = NATIVE


@pytest.mark.unguarded
class TestUnguarded(ProviderContract):
    provider = NATIVE
