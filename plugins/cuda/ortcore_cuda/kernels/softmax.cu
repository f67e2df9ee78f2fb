// Softmax, or with LOGARITHM its log, over the middle axis of [outer, width, inner]. One block per row.

struct Args {
  T* out;
  const T* x;
  i64 rows;
  i64 width;
  i64 inner;
};

// ONNX defines Softmax by Exp and ReduceSum in the tensor's own type, and its expected float16
// values show those roundings. Only an overflow is not copied.
template <class Stored>
DEVICE Wide<Stored> as_defined(Wide<Stored> x) { return x; }
#if WITH_HALF && !LOGARITHM
template <>
DEVICE float as_defined<__half>(float x) { return x < 65504.0f ? rounded<__half>(x) : x; }
#endif

DEVICE void one_row(const Args& a, i64 row) {
  using W = Wide<T>;
  i64 outer = row;
  const i64 column = take_digit(outer, a.inner);
  const i64 start = outer * a.width * a.inner + column;
  const T* x = a.x + start;

  W peak = -infinity();
  for (i64 i = threadIdx.x; i < a.width; i += blockDim.x) peak = Max()(peak, widen(x[i * a.inner]));
  peak = across_block(peak, Max());

  // The log leaves the peaks out of the sum and adds them last, so that log1p sees a small rest.
  W total = 0, peaks = 0;
  for (i64 i = threadIdx.x; i < a.width; i += blockDim.x) {
    const W shifted = widen(x[i * a.inner]) - peak;
    if (LOGARITHM && shifted == 0) peaks += 1;
    else total += as_defined<T>(exp(shifted));
  }
  total = as_defined<T>(across_block(total, Sum()));
  const W log_total = LOGARITHM ? log1p(total + (across_block(peaks, Sum()) - 1)) : W(0);

  for (i64 i = threadIdx.x; i < a.width; i += blockDim.x) {
    const W shifted = widen(x[i * a.inner]) - peak;
    a.out[start + i * a.inner] =
        narrow<T>(LOGARITHM ? shifted - log_total : as_defined<T>(exp(shifted)) / total);
  }
}

KERNEL(softmax, 1024) { FOR_EACH_BLOCK(row, a.rows) one_row(a, row); }
