import gc

import pytest

from ortcore_coreml import sdk
from tests.coreml_provider.mac import pretend


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each conversion ends with a full collection, which is slow with many modules loaded."""
    if not sdk.is_installed():
        pytest.skip("the coreml extra is not installed")
    sdk.coremltools()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def mac(monkeypatch):
    pretend(monkeypatch)
