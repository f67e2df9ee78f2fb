// softmax((q_scale Q) (k_scale K)' * scale / divisor + mask) V, without ever storing the scores.
// Each factor is applied where the model applies it, and the running result is always a weighted
// mean of V, so nothing overflows here that would not in the separate operators.
//
// A block takes WARPS * ROWS queries of one head, and walks over the keys a tile at a time with a
// running maximum and sum. For scores a lane has one key; for the output, every 32nd column.
// HEAD is the head size rounded up to whole warps. Strides are by batch, head, position, column.

struct Args {
  T* out;
  const T* q;
  const T* k;
  const T* v;
  const T* mask;
  i64 out_strides[4];
  i64 q_strides[4];
  i64 k_strides[4];
  i64 v_strides[4];
  i64 mask_strides[4];
  i64 blocks;
  i64 heads;
  i64 queries;
  i64 keys;
  i64 head_size;
  i64 value_size;
  i64 zero_nans;
  double q_scale;
  double k_scale;
  double scale;
  double divisor;
};

constexpr int QUERIES = WARPS * ROWS;
constexpr int COLUMNS = HEAD / WARP;
// With rows of keys 4 floats apart in the banks, a warp's 16-byte reads do not conflict.
constexpr int KEY_PITCH = HEAD + 4;

// Copies `rows` rows from `first` on into shared memory, with zeros beyond the tensor's edges.
DEVICE void stage(float* tile, int rows, int pitch, const T* head, const i64* strides, i64 first,
                  i64 length, i64 width, float scale) {
  for (int i = threadIdx.x; i < rows * HEAD; i += WARPS * WARP) {
    const int row = i / HEAD, column = i % HEAD;
    const bool inside = first + row < length && column < width;
    tile[row * pitch + column] =
        inside ? widen(head[(first + row) * strides[2] + column * strides[3]]) * scale : 0.0f;
  }
}

DEVICE void one_block(const Args& a, i64 block) {
  __shared__ __align__(16) float q_tile[QUERIES * HEAD];
  __shared__ __align__(16) float k_tile[WARP * KEY_PITCH];
  __shared__ __align__(16) float v_tile[WARP * HEAD];
  __shared__ __align__(16) float weights[QUERIES * WARP];

  i64 batch = block;
  const i64 first_query = take_digit(batch, (a.queries + QUERIES - 1) / QUERIES) * QUERIES;
  const i64 head = take_digit(batch, a.heads);
  const auto start = [&](const i64* strides) { return batch * strides[0] + head * strides[1]; };
  const int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * ROWS;

  stage(q_tile, QUERIES, HEAD, a.q + start(a.q_strides), a.q_strides, first_query, a.queries,
        a.head_size, a.q_scale);
  float peak[ROWS], total[ROWS] = {}, mixed[ROWS][COLUMNS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; ++r) peak[r] = -infinity();

  for (i64 first_key = 0; first_key < a.keys; first_key += WARP) {
    stage(k_tile, WARP, KEY_PITCH, a.k + start(a.k_strides), a.k_strides, first_key, a.keys,
          a.head_size, a.k_scale);
    stage(v_tile, WARP, HEAD, a.v + start(a.v_strides), a.v_strides, first_key, a.keys,
          a.value_size, 1.0f);
    __syncthreads();

    float scores[ROWS] = {};
#pragma unroll 4
    for (int column = 0; column < HEAD; column += 4) {
      const auto k = load<4>(k_tile + lane * KEY_PITCH + column);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const auto q = load<4>(q_tile + (first_row + r) * HEAD + column);
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[r] += q.at[i] * k.at[i];
      }
    }

#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const i64 query = first_query + first_row + r, key = first_key + lane;
      float score = key < a.keys ? scores[r] * float(a.scale) / float(a.divisor) : -infinity();
      if (a.mask && key < a.keys && query < a.queries) {
        const i64* strides = a.mask_strides;
        score += widen(a.mask[start(strides) + query * strides[2] + key * strides[3]]);
      }
      const float higher = Max()(peak[r], across_warp(score, Max()));
      // While every key so far is masked out, subtracting the peak would give NaN.
      const float shift = higher == -infinity() ? 0.0f : higher;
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
    const i64 query = first_query + first_row + r;
    const bool is_nan = !a.zero_nans && !(total[r] > 0);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const int column = c * WARP + lane;
      if (query < a.queries && column < a.value_size)
        a.out[start(a.out_strides) + query * a.out_strides[2] + column * a.out_strides[3]] =
            narrow<T>(is_nan ? not_a_number() : mixed[r][c]);
    }
  }
}

KERNEL(attention, WARPS * WARP) { FOR_EACH_BLOCK(block, a.blocks) one_block(a, block); }
