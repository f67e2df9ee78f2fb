import os
import warnings

import pytest

from ortcore.errors import FallbackWarning
from tests.plugins.cuda import double, shim

# With this set, the tests that can do so run on the real GPU, and those of the double skip.
ON_A_REAL_GPU = os.environ.get("ORTCORE_TEST_GPU") == "1"


@pytest.fixture
def machine():
    """The double, installed in place of CuPy and the libraries."""
    if reason := "it inspects the test double" if ON_A_REAL_GPU else shim.why_unusable():
        pytest.skip(reason)
    with double.installed() as installed:
        yield installed


@pytest.fixture
def gpu(request):
    """The double's machine, or None on a real GPU. On both, a fallback is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield None if ON_A_REAL_GPU else request.getfixturevalue("machine")
