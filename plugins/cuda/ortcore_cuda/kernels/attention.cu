// Attention in float, for any strides. Each factor is applied where the model applies it, and the
// running result is always a weighted mean of V, so nothing overflows here that would not in the
// separate operators.
//
// A warp takes ROWS rows, and walks over the keys a tile at a time with a running maximum and sum.
// For scores a lane has one key; for the output, every 32nd column. HEAD is the head size rounded
// up to whole warps.

#include "attention.cuh"

constexpr int TILE_ROWS = WARPS * ROWS;
constexpr int COLUMNS = HEAD / WARP;
// With rows of keys 4 floats apart in the banks, a warp's 16-byte reads do not conflict.
constexpr int KEY_PITCH = HEAD + 4;
// Tiles of both K and V would not fit in shared memory, so they take turns.
constexpr bool TAKE_TURNS = HEAD > 128;

// Copies a tile's rows into shared memory, with zeros beyond `end` and `width`.
DEVICE void stage(float* tile, int pitch, const T* head, const i64* strides, int first, int end,
                  int width, float scale) {
  const int lane = threadIdx.x % WARP;
#pragma unroll 4
  for (int row = threadIdx.x / WARP; row < WARP; row += WARPS) {
    const T* source = head + (first + row) * strides[2] + lane * strides[3];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const bool inside = first + row < end && c * WARP + lane < width;
      tile[row * pitch + c * WARP + lane] = inside ? widen(source[c * WARP * strides[3]]) * scale : 0.0f;
    }
  }
}

DEVICE void one_block(const Args& a, i64 block) {
  __shared__ __align__(16) float q_tile[TILE_ROWS * HEAD];
  __shared__ __align__(16) float k_tile[WARP * KEY_PITCH + (TAKE_TURNS ? 0 : WARP * HEAD)];
  __shared__ __align__(16) float weights[TILE_ROWS * WARP];
  float* const v_tile = k_tile + (TAKE_TURNS ? 0 : WARP * KEY_PITCH);

  const Task task(a, block, TILE_ROWS);
  const Span keys = task.keys(a, TILE_ROWS, WARP);
  const T* const k = a.k + task.kv_offset(a.k_strides);
  const T* const v = a.v + task.kv_offset(a.v_strides);
  const int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * ROWS;
  const float softcap = a.softcap;

  float peak[ROWS], total[ROWS], mixed[ROWS][COLUMNS] = {};
  Span visible[ROWS];
  const Mask* mask[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Row row = task.row(a, first_row + r);
    const T* q = a.q + task.offset(a.q_strides, row);
    for (int column = lane; column < HEAD; column += WARP)
      q_tile[(first_row + r) * HEAD + column] =
          column < a.head_size ? widen(q[column * a.q_strides[3]]) * float(a.q_scale) : 0.0f;
    visible[r] = task.visible(a, row);
    visible[r].end = Min()(visible[r].end, keys.end);
    mask[r] = MASKED ? a.mask + task.offset(a.mask_strides, row) : nullptr;
    peak[r] = task.has_sink(a) ? widen(a.sinks[row.head]) : -infinity();
    total[r] = task.has_sink(a);
  }

  for (int first_key = keys.first; first_key < keys.end; first_key += WARP) {
    const auto stage_values = [&] {
      stage(v_tile, HEAD, v, a.v_strides, first_key, keys.end, a.value_size, 1.0f);
    };
    stage(k_tile, KEY_PITCH, k, a.k_strides, first_key, keys.end, a.head_size, a.k_scale);
    if (!TAKE_TURNS) stage_values();
    __syncthreads();

    float scores[ROWS] = {};
#pragma unroll 4
    for (int column = 0; column < HEAD; column += 4) {
      const auto key = load<4>(k_tile + lane * KEY_PITCH + column);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const auto query = load<4>(q_tile + (first_row + r) * HEAD + column);
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[r] += query.at[i] * key.at[i];
      }
    }

#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int key = first_key + lane;
      const bool is_seen = visible[r].first <= key && key < visible[r].end;
      float score = scores[r] * float(a.scale) / float(a.divisor);
      if (CAPPED) score = softcap * tanh(score / softcap);
      if (MASKED && is_seen) score += widen(mask[r][key * a.mask_strides[3]]);
      score = is_seen ? score : -infinity();
      const float higher = Max()(peak[r], across_warp(score, Max())), shift = shift_for(higher);
      const float earlier = total[r] * exp(peak[r] - shift), weight = exp(score - shift);
      peak[r] = higher;
      total[r] = earlier + across_warp(weight, Sum());
      // Where the softmax is NaN the weights are 0, which still lets a NaN or infinity in V show.
      const bool is_defined = total[r] > 0;
      weights[(first_row + r) * WARP + lane] = is_defined ? weight / total[r] : 0.0f;
      const float fade = is_defined ? earlier / total[r] : 0.0f;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) mixed[r][c] *= fade;
    }
    __syncwarp();
    if (TAKE_TURNS) {
      __syncthreads();
      stage_values();
      __syncthreads();
    }

#pragma unroll 2
    for (int key = 0; key < WARP; key += 4) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const auto weight = load<4>(weights + (first_row + r) * WARP + key);
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
          for (int c = 0; c < COLUMNS; ++c)
            mixed[r][c] += weight.at[i] * v_tile[(key + i) * HEAD + c * WARP + lane];
      }
    }
    __syncthreads();  // The next tile overwrites this one.
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Row row = task.row(a, first_row + r);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) task.write(a, row, c * WARP + lane, mixed[r][c], peak[r], total[r]);
  }
}

KERNEL(attention, WARPS * WARP, HEAD > 64 ? 2 : 3) { FOR_EACH_BLOCK(block, a.blocks) one_block(a, block); }
