"""The groups of operands that a trace's kernels take."""

from typing import NamedTuple

from ortcore.kit.views import View


class RowNormalization(NamedTuple):
    """The packed operands and results of a layer or RMS normalization of `x + skip + bias`.

    `gamma`, `beta` and `bias` have one row, and `skip` has whole rows, which repeat.
    """

    x: View
    skip: View | None
    bias: View | None
    gamma: View | None
    beta: View | None
    out: View
    # These three need only be written if something reads them.
    total: View
    mean: View
    inverse_deviation: View


class Scoring(NamedTuple):
    """How attention weighs the keys in sight: `softmax(capped(products) + mask)`.

    The products are `(q * q_scale) @ (k * k_scale).T * scale / divisor`.
    """

    q_scale: float = 1.0
    k_scale: float = 1.0
    scale: float = 1.0
    divisor: float = 1.0
    # Unless it is 0, a score `x` becomes `softcap * tanh(x / softcap)`.
    softcap: float = 0.0
    # Each batch's last key, as packed int32. What K and V have after it is never read. It is
    # unchecked, and counts as the nearest of -1 and K's last if it is beyond those.
    last_keys: View | None = None
    # The position of the first query among the keys. None makes the queries the batch's last keys.
    # With `last_keys`, a query that lies after the last key has that key's position.
    first_position: int | None = 0
    # How many keys before and after its own position a query sees. -1 sets no bound.
    left: int = -1
    right: int = -1
    # For each head, the score of one more key, which has no value. Packed, and of Q's type.
    sinks: View | None = None
    # A row gives zeros, not NaN, if all its scores are minus infinity; or if its softmax is NaN.
    zero_blind: bool = False
    zero_nans: bool = False


class Angles(NamedTuple):
    """Rotary positions. `cos` and `sin` are packed tables, whose first `pairs` columns count."""

    cos: View
    sin: View
    pairs: int
    # Whether the two elements of a pair are neighbours, and not `pairs` apart.
    interleaved: bool
    # Each token's row of the tables, as [batch, length] int64. A bad one must decline the call.
    positions: View | None


class NewTokens(NamedTuple):
    """GroupQueryAttention's operands, each as [batch, heads, length, size], and where they go.

    A batch's tokens start at 0 in a prompt, and otherwise end at its entry of `last_keys`. The call
    must be declined unless that entry is in [0, max_keys), and the start in [0, past_length].
    """

    q: View
    k: View
    v: View
    # The caches. They hold the past already.
    keys: View
    values: View
    last_keys: View
    is_prompt: bool
    past_length: int
    max_keys: int
    # The caches' positions after the new tokens become zeros, apart from those before this one.
    kept: int
    # Without `positions`, a token's is its place in the cache.
    angles: Angles | None


class BlockWeights(NamedTuple):
    """A matrix whose element is `(code - zero point) * scale`. Each view is a packed matrix.

    `codes` has each row's bytes, with the first code in a byte's lowest bits. `scales` and `zeros`
    have an entry for each block of a row. `zeros` is packed as the codes are if it is of bytes, is
    otherwise of a float type, or is None for `default_zero`.
    """

    codes: View
    scales: View
    zeros: View | None
    default_zero: int
    bits: int
    block_size: int
    # The length of a row, which may leave codes unused.
    depth: int
    # Each column's block, as checked int32, if that is not `column // block_size`.
    groups: View | None = None
