import sys

import pytest

pytest.importorskip("llvmlite")


def guard_pages(patch=None):
    """Also the `setup` of worker processes."""
    if sys.platform != "win32":
        from tests.plugins.native.guard_pages import install

        install(patch or pytest.MonkeyPatch())


@pytest.fixture(autouse=True)
def _guard_pages(request, monkeypatch):
    if not request.node.get_closest_marker("unguarded"):
        guard_pages(monkeypatch)
