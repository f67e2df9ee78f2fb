"""Attention in each of its forms, and rotary position embedding."""

from ortcore_native.operators.attention import (  # noqa: F401
    group_query,
    multi_head,
    rotary,
    spelled,
    standard,
)
