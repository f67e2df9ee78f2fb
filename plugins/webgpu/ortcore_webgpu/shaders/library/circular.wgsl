// Circular functions, to a few ulp over all floats. WGSL's own may be off by 2^-11, and promise
// nothing beyond pi.

const HALF_PI = 1.57079632679f;

// x = quadrant * pi / 2 + rest, up to whole turns, with |rest| <= pi / 4.
struct Angle {
  quadrant: u32,
  rest: f32,
}

// 32 binary digits of 2 / pi. The first after the point has the position 32.
fn digits_of_two_over_pi(position: u32) -> u32 {
  var words = array(
    0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu,
  );
  let shift = position % 32u;
  return (words[position / 32u] << shift) | ((words[position / 32u + 1u] >> 1u) >> (31u - shift));
}

// Of |x|, by Payne and Hanek's method: the digits of 2 / pi that give whole turns are left out.
fn reduced(x: f32) -> Angle {
  if is_below(x, 0.5 * HALF_PI) { return Angle(0u, fabs_f32(x)); }
  if !is_finite(x) { return Angle(0u, not_a_number()); }
  let given = parts_of(x);
  let position = u32(given.exponent + 7);
  let middle = wide_product(given.mantissa, digits_of_two_over_pi(position + 32u));
  let lower = middle.x + wide_product(given.mantissa, digits_of_two_over_pi(position + 64u)).y;
  let upper = given.mantissa * digits_of_two_over_pi(position) + middle.y + u32(lower < middle.x);
  let quadrant = (upper + (1u << 29u)) >> 30u;
  let excess = upper - (quadrant << 30u);
  let flip = u32(i32(excess) >> 31u);
  let size = (f32(excess ^ flip) * 0x1p32f + f32(lower ^ flip)) * (HALF_PI * 0x1p-62f);
  return Angle(quadrant, select(size, -size, flip != 0u));
}

// The sine of the angle and so many more quadrants, by Taylor's series.
fn sine_of(angle: Angle, quadrants: u32) -> f32 {
  let x = angle.rest;
  let z = -x * x;
  let odd = 1.0 / 6.0 + z * (1.0 / 120.0 + z * (1.0 / 5040.0 + z * (1.0 / 362880.0)));
  let even = 1.0 / 24.0 + z * (1.0 / 720.0 + z * (1.0 / 40320.0 + z * (1.0 / 3628800.0)));
  let sine = select(x + x * z * odd, x, is_below(x, 0x1p-12f));
  let quadrant = angle.quadrant + quadrants;
  let size = select(sine, 1.0 + z * (0.5 + z * even), (quadrant & 1u) != 0u);
  return from_bits(bits(size) ^ ((quadrant & 2u) << 30u));
}

fn sin_f32(x: f32) -> f32 { return sine_of(reduced(x), 2u * u32(has_sign(x))); }
fn cos_f32(x: f32) -> f32 { return sine_of(reduced(x), 1u); }

fn tan_f32(x: f32) -> f32 {
  let angle = reduced(x);
  return divide_f32(sine_of(angle, 2u * u32(has_sign(x))), sine_of(angle, 1u));
}

fn atan_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-12f) | is_nan(x) { return x; }
  let size = select(0x1p60f, abs(x), is_below(x, 0x1p60f));
  // The series is summed within tan(pi / 8) of 0.
  var base = 0.0;
  var t = size;
  if size > 2.41421356 {
    base = HALF_PI;
    t = -1.0 / size;
  } else if size > 0.41421356 {
    base = 0.5 * HALF_PI;
    t = (size - 1.0) / (size + 1.0);
  }
  let z = -t * t;
  let tail = 1.0 / 11.0 + z * (1.0 / 13.0 + z * (1.0 / 15.0 + z * (1.0 / 17.0)));
  let sum = 1.0 / 3.0 + z * (1.0 / 5.0 + z * (1.0 / 7.0 + z * (1.0 / 9.0 + z * tail)));
  return copysign_f32(base + (t + t * z * sum), x);
}

fn asin_f32(x: f32) -> f32 {
  if magnitude(x) > ONE { return not_a_number(); }
  return atan_f32(divide_f32(x, sqrt_f32(fence(1.0 - x) * fence(1.0 + x))));
}

fn acos_f32(x: f32) -> f32 {
  if magnitude(x) > ONE { return not_a_number(); }
  return 2.0 * atan_f32(sqrt_f32(divide_f32(1.0 - x, 1.0 + x)));
}
