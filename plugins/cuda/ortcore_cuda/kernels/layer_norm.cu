// Layer normalisation of `x + skip + bias`, one block per row; without CENTRED, RMS normalisation.
// All but `out` and `x` may be null. `skip` repeats after `skip_rows` rows.
// Float16 is added as half2 where WIDTH allows, and statistics are never narrower than float.

struct Args {
  T* out;
  T* sum;
  float* mean;
  float* inverse_deviation;
  const T* x;
  const T* skip;
  const T* bias;
  const T* gamma;
  const T* beta;
  i64 rows;
  i64 width;
  i64 skip_rows;
  double epsilon;
};

#define FOR_EACH_PACK(column) \
  for (i64 column = threadIdx.x * WIDTH; column < a.width; column += blockDim.x * WIDTH)

// Each pass calls this again: by then the row is in the L1 cache.
DEVICE Pack<T, WIDTH> input(const Args& a, i64 start, i64 skip_start, i64 column) {
  Pack<T, WIDTH> pack = load<WIDTH>(a.x + start + column);
  if (a.skip) pack = add(pack, load<WIDTH>(a.skip + skip_start + column));
  if (a.bias) pack = add(pack, load<WIDTH>(a.bias + column));
  return pack;
}

DEVICE void one_row(const Args& a, i64 row) {
  using W = Wide<T>;
  const i64 start = row * a.width;
  i64 repeat = row;
  const i64 skip_start = take_digit(repeat, a.skip_rows) * a.width;

  W mean = 0;
  if (CENTRED) {
    FOR_EACH_PACK(column) {
      const auto pack = input(a, start, skip_start, column);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) mean += widen(pack.at[i]);
    }
    mean = across_block(mean, Sum()) / W(a.width);
  }

  // A second pass, since the mean of squares less the squared mean cancels.
  W squares = 0;
  FOR_EACH_PACK(column) {
    const auto pack = input(a, start, skip_start, column);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) squares += (widen(pack.at[i]) - mean) * (widen(pack.at[i]) - mean);
  }
  const W scale = W(1) / sqrt(across_block(squares, Sum()) / W(a.width) + W(a.epsilon));

  FOR_EACH_PACK(column) {
    auto pack = input(a, start, skip_start, column);
    if (a.sum) store(a.sum + start + column, pack);
    const auto gamma = a.gamma ? load<WIDTH>(a.gamma + column) : pack;
    const auto beta = a.beta ? load<WIDTH>(a.beta + column) : pack;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      W y = (widen(pack.at[i]) - mean) * scale;
      if (a.gamma) y *= widen(gamma.at[i]);
      pack.at[i] = narrow<T>(a.beta ? y + widen(beta.at[i]) : y);
    }
    store(a.out + start + column, pack);
  }
  if (threadIdx.x == 0 && a.mean) a.mean[row] = mean;
  if (threadIdx.x == 0 && a.inverse_deviation) a.inverse_deviation[row] = scale;
}

KERNEL(layer_norm, 1024) { FOR_EACH_BLOCK(row, a.rows) one_row(a, row); }
