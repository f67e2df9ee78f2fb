// The first half of GroupQueryAttention: turns the queries and the new keys, and writes the new keys
// and values into the caches. Strides are by batch, head, position, column.
//
// Each batch's tokens start at 0 in a prompt, and otherwise end with its entry of `last_keys`. The
// cache's positions after them become zeros, apart from those before `kept`. Without rotation
// `turned` is null, and `heads` and `pairs` are 0.

struct Args {
  T* turned;
  T* keys;
  T* values;
  const T* q;
  const T* k;
  const T* v;
  const int* last_keys;
  const i64* positions;
  const T* cos;
  const T* sin;
  int* fault;
  i64 q_strides[4];
  i64 k_strides[4];
  i64 v_strides[4];
  i64 key_strides[4];
  i64 value_strides[4];
  i64 position_strides[2];
  i64 items;
  i64 heads;
  i64 kv_heads;
  i64 length;
  i64 size;
  i64 is_prompt;
  i64 past_length;
  i64 cache_length;
  i64 max_keys;
  i64 kept;
  i64 angles;
  i64 angle_pitch;
  i64 pairs;
  i64 interleaved;
};

#include "rotary.cuh"

KERNEL(append_heads, 256) {
  FOR_EACH_ITEM(item, a.items) {
    i64 batch = item;
    const int column = take_digit(batch, a.size);
    i64 head = take_digit(batch, a.heads + 2 * a.kv_heads);
    const i64 token = take_digit(batch, a.length);
    const auto at = [&](const i64* strides, i64 position) {
      return batch * strides[0] + head * strides[1] + position * strides[2];
    };

    const i64 end = a.last_keys[batch] + 1ll, start = a.is_prompt ? 0 : end - a.length;
    i64 row = start + token;
    if (a.positions)
      row = a.positions[batch * a.position_strides[0] + token * a.position_strides[1]];
    const bool fits = 0 < end && end <= a.max_keys && 0 <= start && start <= a.past_length;
    if (!fits || (a.pairs && (row < 0 || row >= a.angles))) {
      *a.fault = 1;
      continue;
    }

    if (head < a.heads) {
      a.turned[((batch * a.length + token) * a.heads + head) * a.size + column] =
          rotated(a, a.q + at(a.q_strides, token), a.q_strides[3], column, row);
      continue;
    }
    // A call that is known to fail leaves alone what the cache had, which may be the caller's state.
    if (start < a.past_length && *static_cast<volatile int*>(a.fault)) continue;
    head -= a.heads;
    const bool is_key = head < a.kv_heads;
    head -= is_key ? 0 : a.kv_heads;
    const i64* strides = is_key ? a.key_strides : a.value_strides;
    T* cache = (is_key ? a.keys : a.values) + at(strides, 0) + column * strides[3];
    cache[(start + token) * strides[2]] =
        is_key ? rotated(a, a.k + at(a.k_strides, token), a.k_strides[3], column, row)
               : a.v[at(a.v_strides, token) + column * a.v_strides[3]];
    for (i64 gap = Max()(start + a.length, a.kept) + token; gap < a.cache_length; gap += a.length)
      cache[gap * strides[2]] = narrow<T>(0.0f);
  }
}
