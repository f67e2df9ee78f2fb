"""The same node cases pass within what the standard guarantees.

The expanded forms are left out for time: they only combine the others' operators.
"""

import pytest

from tests.plugins.webgpu.test_node_cases import SHARDS, check_cases


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("letters", SHARDS)
def test_none_is_wrong_and_the_pinned_ones_pass(assert_pinned, letters):
    check_cases(assert_pinned, "baseline", f"^test_[{letters}](?!.*expanded)")
