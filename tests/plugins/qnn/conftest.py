import pytest

from ortcore_qnn.provider import QnnProvider


@pytest.fixture(autouse=True, scope="package")
def library():
    if reason := QnnProvider.unavailable():
        pytest.skip(reason)
