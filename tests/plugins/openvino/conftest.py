import importlib.util

import pytest


def pytest_runtest_setup():
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("the openvino extra is not installed")
