"""Attention as one kernel, or as two where few queries leave their keys to many blocks."""

from typing import Any

from ortcore.plugin import Scoring, View, common_factor
from ortcore_cuda.kernels import FLOAT16, FLOAT32, HALVES, WARP, source
from ortcore_cuda.planning.trace import Trace

WARPS = 4
# The tiles of a larger head would fit neither shared memory nor the registers.
_MAX_HEAD_SIZE = 256
# The kernels count rows and keys in 32 bits.
_MAX_COUNT = 2**30
# Above this many multiplications, cuBLASLt's TF32 should repay the extra launches.
_TF32_WORK = 2**26
_BFLOAT16_CAPABILITY = 80
# attention_mma.cu's rows in a block, and the elements that it moves at once.
_MMA_ROWS, _MMA_PACK = 64, 8
# The keys of so few queries are cut into parts of at least so many, until a large GPU is busy.
_FEW_QUERIES, _PART_KEYS, _MAX_PARTS, _BUSY_BLOCKS = 16, 128, 64, 512


def attend(
    trace: Trace, q: View, k: View, v: View, mask: View | None, scoring: Scoring
) -> View | None:
    (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    size, rows = int(max(head_size, value_size)), heads // kv_heads * queries
    if q.dtype not in (FLOAT32, *HALVES) or size > _MAX_HEAD_SIZE or max(rows, keys) > _MAX_COUNT:
        return None
    may_round = q.dtype == FLOAT32 and trace.gpu.options.use_tf32 and scoring.last_keys is None
    if may_round and queries > _FEW_QUERIES and q.size * keys > _TF32_WORK:
        return None

    macros: dict[str, Any] = {"T": q.dtype, "Mask": (mask or q).dtype}
    macros |= {"MASKED": mask is not None, "CAPPED": bool(scoring.softcap)}
    if _has_tensor_cores(trace, q, v):
        q, k, v = (_in_packs(trace, x) for x in (q, k, v))
        kernel = source("attention_mma", HEAD=_rounded_up(size, 16), **macros)
        tile_rows, threads = _MMA_ROWS, 4 * WARP
    else:
        # A row's arithmetic is the same whatever other rows its warp has.
        each = 1 if rows <= WARPS else 2 if size > 128 else 4
        kernel = source("attention", HEAD=_rounded_up(size, WARP), WARPS=WARPS, ROWS=each, **macros)
        tile_rows, threads = WARPS * each, WARPS * WARP

    tiles = batch * kv_heads * -(-rows // tile_rows)
    parts = _parts(tiles, queries, keys, scoring)
    # Heads are stored side by side, so that the usual Transpose and Reshape after this are free.
    out = trace.empty((batch, queries, heads, value_size), q.dtype).transpose((0, 2, 1, 3))
    partial = None
    if parts > 1:
        partial = trace.empty((batch, queries, heads, parts, value_size + 2), FLOAT32)
    views = {"out": None if partial else out, "q": q, "k": k, "v": v, "mask": mask}
    arguments: dict[str, Any] = scoring._asdict() | views
    arguments |= {f"{name}_strides": x.strides if x else () for name, x in views.items()}
    arguments["first_position"] = -1 if scoring.first_position is None else scoring.first_position
    trace.launch(
        kernel,
        tiles * parts,
        threads,
        partial=partial,
        blocks=tiles * parts,
        parts=parts,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        **arguments,
    )
    if partial:
        trace.for_each(
            source("merge_parts", T=q.dtype),
            out=out,
            partial=partial,
            items=out.size,
            parts=parts,
            value_size=value_size,
            zero_blind=scoring.zero_blind,
            zero_nans=scoring.zero_nans,
        )
    return out


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _has_tensor_cores(trace: Trace, q: View, v: View) -> bool:
    if q.dtype not in HALVES or q.shape[3] % _MMA_PACK or v.shape[3] % _MMA_PACK:
        return False
    return q.dtype == FLOAT16 or trace.gpu.card.capability >= _BFLOAT16_CAPABILITY


def _in_packs(trace: Trace, x: View) -> View:
    """`x` with packed columns, and rows that start at multiples of 16 bytes."""
    steps = (stride for size, stride in zip(x.shape[:3], x.strides) if size > 1)
    is_aligned = all(common_factor(step, _MMA_PACK) == _MMA_PACK for step in steps)
    return x if x.strides[3] == 1 and is_aligned and x.alignment >= 16 else trace.copy(x)


def _parts(tiles: int, queries: int, keys: int, scoring: Scoring) -> int:
    if queries > _FEW_QUERIES:
        return 1
    if scoring.left >= 0 and scoring.right >= 0:
        keys = min(keys, scoring.left + scoring.right + queries)
    if keys <= _PART_KEYS:
        return 1
    return max(min(-(-keys // _PART_KEYS), _BUSY_BLOCKS // tiles, _MAX_PARTS), 1)
