// Attention in a 16-bit float on tensor cores, with sums and the softmax in float.
//
// A warp takes 16 rows and keeps their queries, scores and results in fragments. A lane has two of
// the rows, and of every 8 columns 2. The scores' fragments are, two side by side, the left operand
// of the product with V. While one of K and V is multiplied, the other's next tile is on its way.
// HEAD is the head size rounded up to 16. Columns are packed, and rows are aligned to 16 bytes.

#include "attention.cuh"
#include "ptx.cuh"

constexpr int WARPS = 4, TILE_ROWS = 16 * WARPS;
constexpr int TILE_KEYS = HEAD > 128 ? 16 : 64;
// With rows an odd number of 16 bytes apart, ldmatrix reads without conflicts.
constexpr int PITCH = HEAD + 8;
// The registers have room for so many fragments of queries, and shared memory keeps any others.
constexpr int HELD = HEAD > 128 ? 6 : HEAD / 16;

DEVICE unsigned bits_of(Pack<T, 2> pair) {
  union {
    Pack<T, 2> pair;
    unsigned bits;
  } both = {pair};
  return both.bits;
}

// Starts to copy a tile's rows into shared memory, with zeros beyond `end` and `width`.
DEVICE void fetch(T* tile, const T* head, i64 stride, int first, int end, int width) {
#pragma unroll 1
  for (int i = threadIdx.x; i < TILE_KEYS * HEAD / 8; i += WARPS * WARP) {
    const int row = i / (HEAD / 8), column = i % (HEAD / 8) * 8;
    const bool is_inside = first + row < end && column < width;
    const T* source = is_inside ? head + (first + row) * stride + column : head;
    start_copy(tile + row * PITCH + column, source, is_inside);
  }
}

template <class Combine>
DEVICE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(0xffffffffu, value, 1));
  return combine(value, __shfl_xor_sync(0xffffffffu, value, 2));
}

DEVICE void one_block(const Args& a, i64 block) {
  __shared__ __align__(16) unsigned short k_bits[TILE_KEYS * PITCH], v_bits[TILE_KEYS * PITCH];
  __shared__ Pack<unsigned, 4> other_q[HEAD > 128 ? (HEAD / 16 - HELD) * WARPS * WARP : 1];
  T* const k_tile = reinterpret_cast<T*>(k_bits);
  T* const v_tile = reinterpret_cast<T*>(v_bits);

  const Task task(a, block, TILE_ROWS);
  const Span keys = task.keys(a, TILE_ROWS, TILE_KEYS);
  const T* const k = a.k + task.kv_offset(a.k_strides);
  const T* const v = a.v + task.kv_offset(a.v_strides);
  if (keys.first < keys.end) fetch(k_tile, k, a.k_strides[2], keys.first, keys.end, a.head_size);

  const int lane = threadIdx.x % WARP, warp_row = threadIdx.x / WARP * 16, pair = lane % 4 * 2;
  const bool has_rows = task.row(a, warp_row).exists;
  const float scale = a.q_scale * a.k_scale * a.scale / a.divisor, softcap = a.softcap;
  // Weights are not normalised until the end, and a sum of bfloat16 values could overflow.
  const float shrink = WITH_BFLOAT16 ? 0x1p-20f : 1.0f;

  Pack<unsigned, 4> q[HELD];
  const auto fragment = [&](int c) -> Pack<unsigned, 4>& {
    return c < HELD ? q[c] : other_q[(c - HELD) * WARPS * WARP + threadIdx.x];
  };
  float peak[2], total[2], mixed[HEAD / 8][4] = {};
  Span visible[2];
  const Mask* mask[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = task.row(a, warp_row + lane / 4 + 8 * r);
    const T* source = a.q + task.offset(a.q_strides, row);
#pragma unroll
    for (int c = 0; c < HEAD / 8; ++c)
      fragment(c / 2).at[c % 2 * 2 + r] = c * 8 < a.head_size ? bits_of(load<2>(source + c * 8 + pair)) : 0;
    visible[r] = task.visible(a, row);
    visible[r].end = Min()(visible[r].end, keys.end);
    mask[r] = MASKED ? a.mask + task.offset(a.mask_strides, row) : nullptr;
    peak[r] = task.has_sink(a) ? widen(a.sinks[row.head]) : -infinity();
    // Each of a row's four lanes has a part of its total.
    total[r] = task.has_sink(a) && pair == 0;
  }

  for (int first_key = keys.first; first_key < keys.end; first_key += TILE_KEYS) {
    finish_copies();
    fetch(v_tile, v, a.v_strides[2], first_key, keys.end, a.value_size);

    float scores[TILE_KEYS / 8][4] = {};
    if (has_rows) {
      const T* rows = k_tile + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
#pragma unroll
      for (int c = 0; c < HEAD / 16; ++c)
#pragma unroll
        for (int n = 0; n < TILE_KEYS / 16; ++n) {
          unsigned b[4];
          ldmatrix<false>(b, rows + n * 16 * PITCH + c * 16);
          multiply_add(scores[2 * n], fragment(c).at, b[0], b[1]);
          multiply_add(scores[2 * n + 1], fragment(c).at, b[2], b[3]);
        }
    }

    finish_copies();
    if (first_key + TILE_KEYS < keys.end)
      fetch(k_tile, k, a.k_strides[2], first_key + TILE_KEYS, keys.end, a.head_size);
    if (!has_rows) continue;

    unsigned weights[TILE_KEYS / 16][4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // fmaxf skips a NaN score, which still reaches the total.
      float higher = peak[r];
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; ++i) {
        float& score = scores[i / 2][2 * r + i % 2];
        const int key = first_key + i / 2 * 8 + pair + i % 2;
        const bool is_seen = visible[r].first <= key && key < visible[r].end;
        score = CAPPED ? softcap * tanh(score * (scale / softcap)) : score * scale;
        if (MASKED && is_seen) score += widen(mask[r][key * a.mask_strides[3]]);
        score = is_seen ? score : -infinity();
        higher = fmaxf(higher, score);
      }
      higher = across_row(higher, Max());
      const float shift = shift_for(higher), fade = __expf(peak[r] - shift);
      peak[r] = higher;
      total[r] *= fade;
      // Where the softmax is NaN, only a NaN or infinity in V makes `mixed` one.
#pragma unroll
      for (int i = 0; i < HEAD / 4; ++i) mixed[i / 2][2 * r + i % 2] *= fmaxf(fade, 0.0f);
#pragma unroll
      for (int n = 0; n < TILE_KEYS / 8; ++n) {
        Pack<T, 2> two;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float weight = __expf(scores[n][2 * r + i] - shift);
          total[r] += weight;
          two.at[i] = narrow<T>(fmaxf(weight, 0.0f) * shrink);
        }
        weights[n / 2][n % 2 * 2 + r] = bits_of(two);
      }
    }

    const T* rows = v_tile + lane % 16 * PITCH + lane / 16 * 8;
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 16; ++n)
#pragma unroll
      for (int c = 0; c < HEAD / 16; ++c) {
        unsigned b[4];
        ldmatrix<true>(b, rows + n * 16 * PITCH + c * 16);
        multiply_add(mixed[2 * c], weights[n], b[0], b[1]);
        multiply_add(mixed[2 * c + 1], weights[n], b[2], b[3]);
      }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = task.row(a, warp_row + lane / 4 + 8 * r);
    const float sum = across_row(total[r], Sum()), factor = sum > 0 ? 1 / (sum * shrink) : 0.0f;
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i)
      task.write(a, row, i / 2 * 8 + pair + i % 2, mixed[i / 2][2 * r + i % 2] * factor, peak[r], sum);
  }
}

KERNEL(attention_mma, WARPS * WARP) { FOR_EACH_BLOCK(block, a.blocks) one_block(a, block); }
