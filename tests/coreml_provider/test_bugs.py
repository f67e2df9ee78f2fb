"""A bug is raised to the caller: as a refusal or a fallback, it would pass for a limit."""

import pytest

from ortcore_coreml import sdk
from ortcore_coreml.builders import unary
from tests.coreml_provider.support import layer, session

pytestmark = pytest.mark.usefixtures("mac")


def assert_raised_from(owner, name, kind, monkeypatch):
    def fail(*_, **__):
        raise kind("a planted bug")

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(kind, match="a planted bug"):
        session(layer(), strict=False)


@pytest.mark.parametrize("kind", [TypeError, IndexError, ValueError, KeyError])
def test_in_a_builder(kind, monkeypatch):
    assert_raised_from(unary, "op", kind, monkeypatch)


@pytest.mark.parametrize("kind", [TypeError, IndexError, AssertionError])
def test_in_adding_an_operation(kind, monkeypatch):
    assert_raised_from(sdk.mil().Builder, "tanh", kind, monkeypatch)


def test_in_converting(monkeypatch):
    assert_raised_from(sdk.coremltools(), "convert", TypeError, monkeypatch)


@pytest.mark.parametrize("step", ["compileModel", "__init__"])
def test_in_calling_core_ml(step, stand_in, monkeypatch):
    assert_raised_from(stand_in, step, TypeError, monkeypatch)
