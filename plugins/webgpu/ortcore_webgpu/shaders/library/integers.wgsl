// Integers of 64 bits, signed or not, as the type `Long`, which features/ defines.

// All 64 bits of a product, the lower word first.
fn wide_product(x: u32, y: u32) -> vec2<u32> {
  let first = (x >> 16u) * (y & 0xffffu) + (((x & 0xffffu) * (y & 0xffffu)) >> 16u);
  let second = (x & 0xffffu) * (y >> 16u) + (first & 0xffffu);
  return vec2(x * y, (x >> 16u) * (y >> 16u) + (first >> 16u) + (second >> 16u));
}

struct Division {
  quotient: Long,
  rest: Long,
}

fn long_of_i32(x: i32) -> Long { return long_of(u32(x), u32(x >> 31u)); }
fn is_negative(x: Long) -> bool { return high_word(x) >= 0x80000000u; }
fn negate_long(x: Long) -> Long { return subtract_long(long_of(0u, 0u), x); }
fn negated_if(x: Long, condition: bool) -> Long { return select(x, negate_long(x), condition); }
fn size_of_long(x: Long) -> Long { return negated_if(x, is_negative(x)); }

fn equal_long(x: Long, y: Long) -> bool {
  return (low_word(x) == low_word(y)) & (high_word(x) == high_word(y));
}

fn less_u64(x: Long, y: Long) -> bool {
  let is_tied = high_word(x) == high_word(y);
  return select(high_word(x) < high_word(y), low_word(x) < low_word(y), is_tied);
}

fn less_i64(x: Long, y: Long) -> bool { return less_u64(x, y) != is_negative(x ^ y); }
fn at_most_u64(x: Long, y: Long) -> bool { return !less_u64(y, x); }
fn at_most_i64(x: Long, y: Long) -> bool { return !less_i64(y, x); }

// Amounts count modulo 64. WGSL's own count modulo 32.
fn shift_left_long(x: Long, amount: u32) -> Long {
  let lower = low_word(x) << amount;
  let upper = (high_word(x) << amount) | ((low_word(x) >> 1u) >> ~amount);
  return select(long_of(lower, upper), long_of(0u, lower), (amount & 32u) != 0u);
}

fn shift_right_u64(x: Long, amount: u32) -> Long {
  let upper = high_word(x) >> amount;
  let lower = (low_word(x) >> amount) | ((high_word(x) << 1u) << ~amount);
  return select(long_of(lower, upper), long_of(upper, 0u), (amount & 32u) != 0u);
}

fn shift_right_i64(x: Long, amount: u32) -> Long {
  let flip = long_of_i32(-i32(is_negative(x)));
  return shift_right_u64(x ^ flip, amount) ^ flip;
}

fn quotient_u64(x: Long, y: Long) -> Long { return divided(x, y).quotient; }
fn leftover_u64(x: Long, y: Long) -> Long { return divided(x, y).rest; }

fn quotient_i64(x: Long, y: Long) -> Long {
  return negated_if(quotient_u64(size_of_long(x), size_of_long(y)), is_negative(x ^ y));
}

fn leftover_i64(x: Long, y: Long) -> Long {
  return negated_if(leftover_u64(size_of_long(x), size_of_long(y)), is_negative(x));
}

// Drivers differ on the remainder of negative numbers, so sizes are divided.
fn quotient_i32(x: i32, y: i32) -> i32 {
  let size = i32(u32(abs(x)) / u32(abs(y)));
  return select(size, -size, (x ^ y) < 0);
}

fn leftover_i32(x: i32, y: i32) -> i32 { return x - quotient_i32(x, y) * y; }

fn f32_of_u64(x: Long) -> f32 {
  let shift = 32u - countLeadingZeros(high_word(x));
  let leading = shift_right_u64(x, shift);
  let is_inexact = !equal_long(shift_left_long(leading, shift), x);
  return f32(low_word(leading) | u32(is_inexact)) * bitcast<f32>((127u + shift) << 23u);
}

fn f32_of_i64(x: Long) -> f32 {
  let size = f32_of_u64(size_of_long(x));
  return select(size, -size, is_negative(x));
}

// Rounds towards 0. What no integer of 64 bits holds gives the least.
fn long_of_f32(x: f32) -> Long {
  if !is_below(x, 0x1p64f) { return long_of(0u, 0x80000000u); }
  if is_below(x, 1.0) { return long_of(0u, 0u); }
  let given = parts_of(x);
  let size = shift_right_u64(long_of(0u, given.mantissa << 8u), u32(63 - given.exponent));
  return negated_if(size, has_sign(x));
}

// What an i32 does not hold gives the least one, which is out of range for any tensor.
fn saturated(x: Long) -> i32 {
  let index = i32(low_word(x));
  return select(i32(-0x80000000), index, equal_long(long_of_i32(index), x));
}
