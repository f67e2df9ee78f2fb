// `Long` as two words, the lower first.

alias Long = vec2<u32>;

fn long_of(lower: u32, upper: u32) -> Long { return vec2(lower, upper); }
fn low_word(x: Long) -> u32 { return x.x; }
fn high_word(x: Long) -> u32 { return x.y; }

fn add_long(x: Long, y: Long) -> Long { return x + y + vec2(0u, u32(x.x + y.x < x.x)); }
fn subtract_long(x: Long, y: Long) -> Long { return x - y - vec2(0u, u32(x.x < y.x)); }

fn multiply_long(x: Long, y: Long) -> Long {
  return wide_product(x.x, y.x) + vec2(0u, x.x * y.y + x.y * y.x);
}

// Long division, a bit at a time.
fn divided(x: Long, y: Long) -> Division {
  if (x.y | y.y) == 0u { return Division(vec2(x.x / y.x, 0u), vec2(x.x % y.x, 0u)); }
  var quotient = x;
  var rest = Long();
  for (var bit = 0; bit < 64; bit++) {
    let overflows = is_negative(rest);
    rest = shift_left_long(rest, 1u) | vec2(quotient.y >> 31u, 0u);
    quotient = shift_left_long(quotient, 1u);
    if overflows | !less_u64(rest, y) {
      rest = subtract_long(rest, y);
      quotient.x |= 1u;
    }
  }
  return Division(quotient, rest);
}
