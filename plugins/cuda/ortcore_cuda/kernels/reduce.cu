// Reduces a strided tensor with Combine, accumulating in Total. Each output is cut into `parts`
// results, which a second launch reduces. With COOPERATIVE a block makes a result, else a thread.

struct Args {
  Out* out;
  const T* x;
  i64 results;
  i64 parts;
  i64 length;
  i64 divisor;
  i64 kept_rank;
  i64 kept_sizes[MAX_RANK];
  i64 kept_strides[MAX_RANK];
  i64 rank;
  i64 sizes[MAX_RANK];
  i64 strides[MAX_RANK];
};

DEVICE Total gathered(const Args& a, i64 result, i64 first, i64 step) {
  const i64 part = take_digit(result, a.parts);
  const T* x = a.x + offset_of(result, a.kept_rank, a.kept_sizes, a.kept_strides);
  Total total = IDENTITY;
  for (i64 i = part * step + first; i < a.length; i += a.parts * step)
    total = Combine()(total, Total(widen(x[offset_of(i, a.rank, a.sizes, a.strides)])));
  return total;
}

DEVICE Out finished(const Args& a, Total total) {
  return narrow<Out>(a.divisor == 1 ? total : total / Total(a.divisor));
}

KERNEL(reduce, 1024) {
#if COOPERATIVE
  FOR_EACH_BLOCK(result, a.results) {
    const Total total = across_block(gathered(a, result, threadIdx.x, blockDim.x), Combine());
    if (threadIdx.x == 0) a.out[result] = finished(a, total);
  }
#else
  FOR_EACH_ITEM(result, a.results) a.out[result] = finished(a, gathered(a, result, 0, 1));
#endif
}
