// The plain direct convolution, for whatever cuDNN turns down. One thread per output.

struct Args {
  T* out;
  const T* x;
  const T* weights;
  i64 items;
  i64 filters;
  i64 group_filters;
  i64 group_channels;
  i64 x_strides[5];
  i64 image[3];
  i64 kernel[3];
  i64 output[3];
  i64 steps[3];
  i64 dilations[3];
  i64 before[3];
};

#include "window.cuh"

KERNEL(convolve, 256) {
  const i64 taps = a.kernel[0] * a.kernel[1] * a.kernel[2];
  FOR_EACH_ITEM(item, a.items) {
    i64 batch = item;
    const Corner corner = take_corner(a, batch);
    const i64 filter = take_digit(batch, a.filters);
    const i64 first_channel = filter / a.group_filters * a.group_channels;
    const T* x = a.x + batch * a.x_strides[0] + first_channel * a.x_strides[1];
    const T* weights = a.weights + filter * a.group_channels * taps;
    Wide<T> total = 0;
    for_each_tap(a, corner, [&](i64 tap, i64 offset) {
#pragma unroll 1
      for (i64 c = 0; c < a.group_channels; ++c)
        total += widen(x[c * a.x_strides[1] + offset]) * widen(weights[c * taps + tap]);
    });
    a.out[item] = narrow<T>(total);
  }
}
