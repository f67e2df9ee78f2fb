// RotaryEmbedding, into a packed [batch, length, heads, size]. `positions` picks each token's row of
// the tables. One that is out of range gives zeros and sets `fault`.

struct Args {
  T* out;
  const T* x;
  const i64* positions;
  const T* cos;
  const T* sin;
  int* fault;
  i64 x_strides[4];
  i64 position_strides[2];
  i64 items;
  i64 heads;
  i64 length;
  i64 size;
  i64 angles;
  i64 angle_pitch;
  i64 pairs;
  i64 interleaved;
};

#include "rotary.cuh"

KERNEL(rotate, 256) {
  FOR_EACH_ITEM(item, a.items) {
    i64 batch = item;
    const int column = take_digit(batch, a.size);
    const i64 head = take_digit(batch, a.heads), token = take_digit(batch, a.length);
    const i64 row = a.positions[batch * a.position_strides[0] + token * a.position_strides[1]];
    const T* x = a.x + batch * a.x_strides[0] + head * a.x_strides[1] + token * a.x_strides[2];
    const bool inside = 0 <= row && row < a.angles;
    if (!inside) *a.fault = 1;
    a.out[item] = inside ? rotated(a, x, a.x_strides[3], column, row) : narrow<T>(0.0f);
  }
}
