// Running sums or products of integers, along the middle of three strided axes. One warp per line.

struct Args {
  T* out;
  const T* x;
  i64 out_strides[3];
  i64 x_strides[3];
  i64 lines;
  i64 length;
  i64 inner;
  i64 is_exclusive;
};

DEVICE void one_line(const Args& a, i64 outer) {
  const i64 column = take_digit(outer, a.inner);
  const T* x = a.x + outer * a.x_strides[0] + column * a.x_strides[2];
  T* out = a.out + outer * a.out_strides[0] + column * a.out_strides[2];
  const Combine combine;
  u64 earlier = IDENTITY;
  for (i64 first = 0; first < a.length; first += WARP) {
    const i64 at = first + threadIdx.x;
    const u64 own = at < a.length ? u64(x[at * a.x_strides[1]]) : IDENTITY;
    // Over ever larger groups of lanes: the group's total, and that of its lanes before this one.
    u64 total = own, before = earlier;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      const u64 other = __shfl_xor_sync(0xffffffffu, total, distance);
      if (threadIdx.x & distance) before = combine(before, other);
      total = combine(total, other);
    }
    if (at < a.length) out[at * a.out_strides[1]] = T(a.is_exclusive ? before : combine(before, own));
    earlier = combine(earlier, total);
  }
}

KERNEL(scan, WARP) { FOR_EACH_BLOCK(line, a.lines) one_line(a, line); }
