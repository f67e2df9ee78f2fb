// x @ W' + bias for a few rows of x, reading each block-quantized weight once for ROWS of them.
//
// A block takes COLUMNS rows of W, and its threads share their depth a Word, of 8 codes, at a time.
// So a warp reads whole lines of both operands, and a thread uses its 8 values of x COLUMNS times.

struct Args {
  T* out;
  const T* x;
  const unsigned char* codes;
  const T* scales;
  const Zero* zeros;
  const T* bias;
  i64 tasks;
  i64 rows;
  i64 columns;
  i64 words;
  i64 row_bytes;
  i64 blocks;
  double default_zero;
};

#include "blocks.cuh"

constexpr int MAX_WARPS = 8;

// Code i less the zero point. Converting an integer is slow, so the code stays where it lies in 16
// bits, under the exponent for which that place is worth 1, and that power of two is subtracted.
DEVICE float centred(Word word, int i, float zero) {
  const int place = i * BITS % 16;
  const unsigned half = word >> (i * BITS - place), power = (127 + 23 - place) << 23;
  const float raised = __int_as_float((half & CODE_MASK << place) | power);
  const float base = __int_as_float(power);
  return FLOAT_ZEROS ? (raised - base) - zero : raised - (base + zero);
}

DEVICE void one_task(const Args& a, i64 task) {
  __shared__ float sums_by_warp[MAX_WARPS][ROWS * COLUMNS];
  // Tasks that read the same weights are neighbours, and find them in the L2 cache.
  const i64 first_row = take_digit(task, (a.rows + ROWS - 1) / ROWS) * ROWS;
  const i64 first_column = task * COLUMNS;
  const int words = a.words;

  float sums[ROWS][COLUMNS] = {};
#pragma unroll 2
  for (int at = threadIdx.x; at < words; at += blockDim.x) {
    const int block = at / (BLOCK_SIZE / 8);
    float x[ROWS][8];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const auto pack = load<8>(a.x + (Min()(first_row + r, a.rows - 1) * words + at) * 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[r][i] = widen(pack.at[i]);
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const i64 column = Min()(first_column + c, a.columns - 1);
      const Word word = reinterpret_cast<const Word*>(a.codes + column * a.row_bytes)[at];
      const float scale = widen(a.scales[column * a.blocks + block]);
      const float zero = HAS_ZEROS ? zero_point(a, column, block) : 1 << (BITS - 1);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) dot += x[r][i] * centred(word, i, zero);
        sums[r][c] += dot * scale;
      }
    }
  }

#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) {
    const float sum = across_warp(sums[i / COLUMNS][i % COLUMNS], Sum());
    if (threadIdx.x % WARP == 0) sums_by_warp[threadIdx.x / WARP][i] = sum;
  }
  __syncthreads();
  const i64 row = first_row + threadIdx.x / COLUMNS, column = first_column + threadIdx.x % COLUMNS;
  if (threadIdx.x < ROWS * COLUMNS && row < a.rows && column < a.columns) {
    float sum = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) sum += sums_by_warp[warp][threadIdx.x];
    a.out[row * a.columns + column] = narrow<T>(a.bias ? sum + widen(a.bias[column]) : sum);
  }
  __syncthreads();  // The next task writes `sums_by_warp` again.
}

KERNEL(multiply_blocks, MAX_WARPS * WARP) { FOR_EACH_BLOCK(task, a.tasks) one_task(a, task); }
