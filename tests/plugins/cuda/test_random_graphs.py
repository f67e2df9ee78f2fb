"""A sample of `python -m tests.random_graphs --stand-in cuda --providers CUDAExecutionProvider`."""

import pytest

from tests.plugins.cuda.support import CUDA, launches
from tests.random_graphs.judge import judge

CAPTURED = {"enable_cuda_graph": True, "min_num_runs_before_cuda_graph_capture": 1}


@pytest.mark.parametrize("seeds", [range(first, first + 10) for first in (0, 10, 20, 30)], ids=str)
def test_random_graphs_are_right_with_no_fallback(gpu, seeds):
    verdicts = [judge(seed, [(CUDA, CAPTURED if seed % 2 else {})]) for seed in seeds]
    assert [str(verdict) for verdict in verdicts if verdict.status != "right"] == []
    assert gpu is None or launches(gpu), "every node went to the CPU"
