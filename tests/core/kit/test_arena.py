import itertools

import numpy as np
import pytest

from ortcore.plugin import lay_out_arena


@pytest.mark.parametrize("alignment", [1, 64, 256])
def test_buffers_that_live_together_never_overlap(alignment):
    rng = np.random.default_rng(0)
    for _ in range(50):
        sizes = rng.choice([0, *rng.integers(5000, size=12)], 30).tolist()
        lives = [tuple(sorted(rng.integers(20, size=2).tolist())) for _ in sizes]
        offsets, total = lay_out_arena(sizes, lives, alignment)
        assert all(offset % alignment == 0 for offset in [*offsets, total])
        for time in range(20):
            spans = sorted(
                (offset, offset + size)
                for offset, size, (first, last) in zip(offsets, sizes, lives)
                if first <= time <= last and size
            )
            edges = [0, *itertools.chain(*spans), total]
            assert edges == sorted(edges)


def test_a_long_line_of_layers_needs_two_buffers():
    lives = [(step, step + 1) for step in range(5000)]
    assert lay_out_arena([100] * 5000, lives, 64) == ([0, 128] * 2500, 256)


def test_a_small_buffer_takes_the_gap_that_a_dead_one_leaves():
    assert lay_out_arena([8, 32, 16], [(2, 3), (0, 1), (1, 3)], 8) == ([0, 0, 32], 48)


def test_no_buffers_need_no_memory():
    assert lay_out_arena([], [], 64) == ([], 0)
