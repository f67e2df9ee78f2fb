import pytest

import ortcore
from tests.core.api.support import CPU, NUMPY, OPENVINO


@pytest.fixture(
    params=[CPU, NUMPY, OPENVINO], ids=lambda name: name.removesuffix("ExecutionProvider")
)
def provider(request):
    if request.param not in ortcore.get_available_providers():
        pytest.skip(f"{request.param} is not available")
    return request.param


@pytest.fixture
def open_on(provider):
    """Opens a model on each of the providers that compute exactly on a CPU."""
    return lambda model, options=None: ortcore.InferenceSession(model, options, [provider])
