import os
import warnings
from collections import Counter

import pytest

from ortcore.errors import EPFail, FallbackWarning
from ortcore_webgpu.device import adapters
from tests.plugins.webgpu.support import LEVELS


@pytest.fixture
def driver():
    """The first adapter, which is a GPU if there is one. On it, a fallback is an error."""
    try:
        reason = None if adapters.adapters() else "no driver offers an adapter"
    except EPFail as error:
        reason = str(error)
    if reason:
        # CI installs a driver, so there a skip would hide that these tests no longer run.
        (pytest.fail if os.environ.get("ORTCORE_TEST_WEBGPU") == "1" else pytest.skip)(reason)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


@pytest.fixture(params=LEVELS)
def level(request, driver):
    return request.param


@pytest.fixture
def counts(driver, monkeypatch):
    """Gives what wgpu has been asked to do since the last look."""
    from wgpu.backends import wgpu_native

    from ortcore_webgpu.device.commands import Submission
    from ortcore_webgpu.planning.plan import Plan

    seen = Counter()

    def count(kind, method, name, amount=lambda *arguments: 1):
        original = getattr(kind, method)

        def counted(*arguments, **keywords):
            seen[name] += amount(*arguments)
            return original(*arguments, **keywords)

        monkeypatch.setattr(kind, method, counted)

    count(wgpu_native.GPUQueue, "submit", "submissions")
    count(wgpu_native.GPUQueue, "write_buffer", "uploaded", lambda *given: len(given[3]))
    count(wgpu_native.GPUBuffer, "read_mapped", "downloaded", lambda *given: given[2])
    count(wgpu_native.GPUDevice, "create_compute_pipeline", "pipelines")
    count(wgpu_native.GPUDevice, "create_bind_group", "bind groups")
    count(Submission, "dispatch", "dispatches", lambda _, commands: len(commands))
    count(Plan, "__init__", "plans")

    def take():
        taken = seen.copy()
        seen.clear()
        return taken

    return take
