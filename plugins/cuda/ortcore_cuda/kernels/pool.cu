// Max pooling, or with AVERAGE average pooling. One thread per output, in the order of memory.

struct Args {
  T* out;
  const T* x;
  i64 items;
  i64 channels;
  i64 channels_last;
  i64 counts_padding;
  i64 x_strides[5];
  i64 image[3];
  i64 kernel[3];
  i64 output[3];
  i64 steps[3];
  i64 dilations[3];
  i64 before[3];
  i64 after[3];
};

#include "window.cuh"

// With ceil_mode a window may reach beyond the padding, and that part does not count.
DEVICE i64 taps_in_padded_image(const Args& a, Corner corner) {
  i64 count = 1;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    count *= taps_before(a, corner, axis, a.image[axis] + a.after[axis]);
  return count;
}

KERNEL(pool, 256) {
  using W = Wide<T>;
  FOR_EACH_ITEM(item, a.items) {
    i64 batch = item;
    i64 channel = a.channels_last ? take_digit(batch, a.channels) : 0;
    const Corner corner = take_corner(a, batch);
    if (!a.channels_last) channel = take_digit(batch, a.channels);
    const T* x = a.x + batch * a.x_strides[0] + channel * a.x_strides[1];
    W total = AVERAGE ? 0.0f : -infinity();
    i64 count = 0;
    for_each_tap(a, corner, [&](i64, i64 offset) {
      total = AVERAGE ? total + widen(x[offset]) : Max()(total, widen(x[offset]));
      ++count;
    });
    if (AVERAGE) total /= W(a.counts_padding ? taps_in_padded_image(a, corner) : count);
    a.out[item] = narrow<T>(total);
  }
}
