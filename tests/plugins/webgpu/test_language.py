"""The operators of language models. Their shape logic is the kit's, so the cases are CUDA's."""

import functools

import pytest

from tests.plugins.cuda import test_language as cases
from tests.plugins.webgpu.support import run


@pytest.fixture
def gpu(level, monkeypatch):
    """In place of CUDA's fixture, whose tests count no launches when it is None."""
    monkeypatch.setattr(cases, "run", functools.partial(run, level=level))


pytestmark = pytest.mark.usefixtures("gpu")

test_group_query_attention = cases.test_group_query_attention
test_normalized_queries_and_keys = cases.test_queries_and_keys_may_be_normalized
test_a_head_too_large = cases.test_a_head_too_large_for_the_kernels_is_multiplied_step_by_step
test_a_bad_length_or_position = cases.test_a_bad_length_or_position_names_the_node
test_multi_head_attention = cases.test_multi_head_attention
test_the_standard_attention = cases.test_the_standard_attention_has_a_past_a_window_and_a_cap
test_rotary_embedding = cases.test_rotary_embedding
test_matmul_nbits = cases.test_matmul_nbits
test_matmul_nbits_with_groups = cases.test_matmul_nbits_with_groups_and_in_pieces
test_gather_block_quantized = cases.test_gather_block_quantized


@pytest.mark.parametrize("dtype", [cases.F32, cases.F16], ids=str)
def test_a_long_context_with_a_sink_is_shared_among_groups(dtype):
    extra = [None, None, 3 * cases.random(4)]
    cases.group_query(dtype, 2, 1, 600, ends=[601, 2], extra=extra)
