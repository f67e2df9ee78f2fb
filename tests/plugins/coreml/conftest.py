import gc

import pytest

from ortcore_coreml import sdk
from tests.plugins.coreml.mac import IS_REAL, Proxy, pretend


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


@pytest.fixture
def stand_in(mac):
    """For tests that watch or break the native class."""
    if IS_REAL:
        pytest.skip("it needs the stand-in for Core ML")
    return Proxy


@pytest.fixture
def linux(monkeypatch):
    monkeypatch.setattr(sdk, "macos_version", lambda: None)


@pytest.fixture
def conversions(monkeypatch):
    """Grows by one with each program that coremltools converts."""
    ct, seen = sdk.coremltools(), []
    convert = ct.convert
    monkeypatch.setattr(ct, "convert", lambda *a, **k: seen.append(None) or convert(*a, **k))
    return seen
