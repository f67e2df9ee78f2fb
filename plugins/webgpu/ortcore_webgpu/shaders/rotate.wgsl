// Copies [batch, heads, length, size], turning the first `p.pairs` pairs of each head by the angles
// in a row of `cos` and `sin`. That row is from `positions`, or else is the token's place.
//
// With `last_keys` these are GroupQueryAttention's tokens, which start at 0 in a prompt and
// otherwise end at their batch's last key. If `p.cache_length` is not 0, `out` is a cache that they
// go into.

fn turned(head: i32, column: i32, row: i32) -> f32 {
  let own = load_x(head + column * p.x_strides.w);
  if column >= 2 * p.pairs { return own; }
  let is_interleaved = p.interleaved != 0;
  let is_second = select(column >= p.pairs, column % 2 == 1, is_interleaved);
  let pair = select(column - i32(is_second) * p.pairs, column / 2, is_interleaved);
  let partner = select(pair + i32(!is_second) * p.pairs, column ^ 1, is_interleaved);
  let sine = load_sin(row * p.angle_pitch + pair);
  let other = load_x(head + partner * p.x_strides.w);
  return load_cos(row * p.angle_pitch + pair) * own + select(-sine, sine, is_second) * other;
}

fn main(group: i32, thread: i32) {
  var batch = group * THREADS + thread;
  if batch >= p.items { return; }
  let column = take_digit(&batch, p.size);
  let head = take_digit(&batch, p.heads);
  let token = take_digit(&batch, p.length);

  var start = 0;
  if HAS_LAST_KEYS {
    let last = index_last_keys(batch);
    if !ensure((0 <= last) & (last < p.max_keys)) { return; }
    start = select(last + 1 - p.length, 0, p.is_prompt != 0);
    if !ensure((0 <= start) & (start <= p.past_length)) { return; }
  }
  var row = start + token;
  if HAS_POSITIONS { row = index_positions(dot(vec2(batch, token), p.position_strides.xy)); }
  if !ensure((p.pairs == 0) | (u32(row) < u32(p.angles))) { return; }

  let is_cache = p.cache_length != 0;
  // A call that is known to fail leaves alone what the cache had, which may be the caller's state.
  if is_cache && start < p.past_length && atomicLoad(&fault_data[0]) != 0u { return; }
  let line = dot(vec4(batch, head, 0, column), p.out_strides);
  let value = turned(dot(vec3(batch, head, token), p.x_strides.xyz), column, row);
  store_out(line + select(token, start + token, is_cache) * p.out_strides.z, value);
  for (var gap = max(start + p.length, p.kept) + token; gap < p.cache_length; gap += p.length) {
    store_out(line + gap * p.out_strides.z, 0.0);
  }
}
