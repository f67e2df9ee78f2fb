import pytest

from ortcore.testing.contract import ProviderContract
from tests.plugins.cuda.support import CUDA

pytestmark = pytest.mark.usefixtures("gpu")


class TestLaunchByLaunch(ProviderContract):
    provider = CUDA


class TestWithGraphs(ProviderContract):
    provider = (CUDA, {"enable_cuda_graph": "1", "min_num_runs_before_cuda_graph_capture": "1"})
