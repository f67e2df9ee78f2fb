// Float32 arithmetic as IEEE 754 defines it.
//
// WGSL lets a compiler regroup arithmetic and assume that no value is NaN or infinite, and lets a
// device flush denormal numbers and divide to within 2.5 ulp. So values are classified, compared
// and divided through their bits. `p.zero` is 0, which the compiler cannot know: adding it to the
// bits hides where a value came from.

const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const LEAST_NORMAL = 0x00800000u;
const ONE = 0x3f800000u;

fn bits(x: f32) -> u32 { return bitcast<u32>(x) + p.zero; }
fn from_bits(word: u32) -> f32 { return bitcast<f32>(word + p.zero); }
// No arithmetic is regrouped or contracted across this.
fn fence(x: f32) -> f32 { return bitcast<f32>(bits(x)); }

fn infinity() -> f32 { return from_bits(INFINITE); }
fn minus_infinity() -> f32 { return from_bits(SIGN | INFINITE); }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }

fn magnitude(x: f32) -> u32 { return bits(x) & ~SIGN; }
fn has_sign(x: f32) -> bool { return bits(x) >= SIGN; }
fn is_nan(x: f32) -> bool { return magnitude(x) > INFINITE; }
fn is_finite(x: f32) -> bool { return magnitude(x) < INFINITE; }
fn is_zero(x: f32) -> bool { return magnitude(x) == 0u; }
fn is_denormal(x: f32) -> bool { return magnitude(x) - 1u < LEAST_NORMAL - 1u; }
// Whether |x| < bound. NaN is not.
fn is_below(x: f32, bound: f32) -> bool { return magnitude(x) < bitcast<u32>(bound); }

fn negate_f32(x: f32) -> f32 { return from_bits(bits(x) ^ SIGN); }
fn fabs_f32(x: f32) -> f32 { return from_bits(magnitude(x)); }
fn copysign_f32(x: f32, y: f32) -> f32 { return from_bits(magnitude(x) | (bits(y) & SIGN)); }

// An integer with the order of the floats, in which the two zeros are equal.
fn rank_of(x: f32) -> i32 { return select(i32(magnitude(x)), -i32(magnitude(x)), has_sign(x)); }
fn are_ordered(x: f32, y: f32) -> bool { return max(magnitude(x), magnitude(y)) <= INFINITE; }
fn equal_f32(x: f32, y: f32) -> bool { return are_ordered(x, y) & (rank_of(x) == rank_of(y)); }
fn less_f32(x: f32, y: f32) -> bool { return are_ordered(x, y) & (rank_of(x) < rank_of(y)); }
fn at_most_f32(x: f32, y: f32) -> bool { return are_ordered(x, y) & (rank_of(x) <= rank_of(y)); }

// NaN passes through, and a tie gives `y`.
fn maximum_f32(x: f32, y: f32) -> f32 { return select(y, x, is_nan(x) | less_f32(y, x)); }
fn minimum_f32(x: f32, y: f32) -> f32 { return select(y, x, is_nan(x) | less_f32(x, y)); }

// x * 2^64 and x / 2^64, which carry a number out of the denormal range and into it.
fn raised(x: f32) -> f32 {
  return select(x * 0x1p64f, copysign_f32(f32(magnitude(x)) * 0x1p-85f, x), is_denormal(x));
}

fn lowered(x: f32) -> f32 {
  if !is_below(x, 0x1p-62f) { return x * 0x1p-64f; }
  return from_bits(u32(round(abs(x) * 0x1p85f)) | (bits(x) & SIGN));
}

fn add_f32(x: f32, y: f32) -> f32 {
  // Beside anything larger, a denormal number is lost in the rounding.
  if max(magnitude(x), magnitude(y)) - 1u < bitcast<u32>(0x1p-100f) {
    return lowered(fence(raised(x)) + fence(raised(y)));
  }
  return fence(x + fence(y));
}

fn subtract_f32(x: f32, y: f32) -> f32 { return add_f32(x, negate_f32(y)); }

fn multiply_f32(x: f32, y: f32) -> f32 {
  let product = fence(x * fence(y));
  let small = min(magnitude(x), magnitude(y));
  if (small != 0u) & (min(small, magnitude(product)) < LEAST_NORMAL) {
    let large = from_bits(max(magnitude(x), magnitude(y)));
    let size = lowered(fence(raised(from_bits(small))) * large);
    return from_bits(magnitude(size) | ((bits(x) ^ bits(y)) & SIGN));
  }
  return product;
}

// A finite number other than 0 is mantissa * 2^(exponent - 23), with the mantissa in [2^23, 2^24).
struct Parts {
  mantissa: u32,
  exponent: i32,
}

fn parts_of(x: f32) -> Parts {
  let size = magnitude(x);
  let shift = max(countLeadingZeros(size), 8u) - 8u;
  let mantissa = ((size << shift) & (LEAST_NORMAL - 1u)) | LEAST_NORMAL;
  return Parts(mantissa, max(i32(size >> 23u), 1) - 127 - i32(shift));
}

// The bits of the float nearest to wide * 2^(exponent - 25). `wide` is in [2^25, 2^26), and is odd
// if it stands for a number with more digits.
fn assembled(wide: u32, exponent: i32) -> u32 {
  let dropped = 2u + u32(clamp(-126 - exponent, 0, 26));
  let kept = (wide + (1u << (dropped - 1u)) - 1u + ((wide >> dropped) & 1u)) >> dropped;
  return select(kept + (u32(max(exponent + 126, 0)) << 23u), INFINITE, exponent > 127);
}

// x * 2^power, for a positive normal x.
fn scaled(x: f32, power: i32) -> f32 {
  let mantissa = (bits(x) & (LEAST_NORMAL - 1u)) | LEAST_NORMAL;
  return from_bits(assembled(mantissa << 2u, i32(bits(x) >> 23u) - 127 + power));
}

// The device's quotient is corrected by its remainder, so that 6 / 3 is not just below 2.
fn divide_f32(x: f32, y: f32) -> f32 {
  let top = parts_of(x);
  let bottom = parts_of(y);
  let is_less = top.mantissa < bottom.mantissa;
  let dividend = top.mantissa << u32(is_less);
  let divisor = bottom.mantissa;
  var quotient = u32(f32(dividend) / f32(divisor) * 0x1p25f);
  quotient += u32(i32(round(f32(i32((dividend << 25u) - quotient * divisor)) / f32(divisor))));
  let rest = i32((dividend << 25u) - quotient * divisor);
  let wide = (quotient - u32(rest < 0)) | u32(rest != 0);
  var size = assembled(wide, top.exponent - bottom.exponent - i32(is_less));

  let is_infinite = !is_finite(x) | is_zero(y);
  let vanishes = is_zero(x) | !is_finite(y);
  size = select(select(size, 0u, vanishes), INFINITE, is_infinite);
  size = select(size, 0x7fc00000u, (is_infinite & vanishes) | !are_ordered(x, y));
  return from_bits(size | ((bits(x) ^ bits(y)) & SIGN));
}

fn sqrt_f32(x: f32) -> f32 {
  if is_zero(x) | (bits(x) == INFINITE) { return x; }
  if bits(x) > INFINITE { return not_a_number(); }
  let given = parts_of(x);
  let mantissa = given.mantissa << u32(given.exponent & 1);
  let square = f32(mantissa) * 0x1p27f;
  let estimate = sqrt(square);
  var root = u32(0.5 * (estimate + square / estimate));
  root += u32(i32(round(f32(i32((mantissa << 27u) - root * root)) / f32(2u * root))));
  let rest = i32((mantissa << 27u) - root * root);
  return from_bits(assembled((root - u32(rest < 0)) | u32(rest != 0), given.exponent >> 1u));
}

fn fmod_f32(x: f32, y: f32) -> f32 {
  if !is_finite(x) | is_nan(y) | is_zero(y) { return not_a_number(); }
  if magnitude(x) < magnitude(y) { return x; }
  let top = parts_of(x);
  let bottom = parts_of(y);
  var rest = top.mantissa % bottom.mantissa;
  for (var gap = top.exponent - bottom.exponent; gap > 0; gap -= 8) {
    rest = (rest << u32(min(gap, 8))) % bottom.mantissa;
  }
  let shift = countLeadingZeros(rest) - 6u;
  let size = select(assembled(rest << shift, bottom.exponent + 2 - i32(shift)), 0u, rest == 0u);
  return from_bits(size | (bits(x) & SIGN));
}

fn rint_f32(x: f32) -> f32 { return select(x, copysign_f32(round(x), x), is_below(x, 0x1p23f)); }

fn floor_f32(x: f32) -> f32 {
  let whole = select(copysign_f32(floor(x), x), -1.0, is_denormal(x) & has_sign(x));
  return select(x, whole, is_below(x, 0x1p23f));
}

fn ceil_f32(x: f32) -> f32 { return negate_f32(floor_f32(negate_f32(x))); }
