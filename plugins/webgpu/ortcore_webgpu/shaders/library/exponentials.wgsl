// Exponentials, logarithms and what is made of them, to a few ulp over all floats. WGSL bounds the
// error of its own only absolutely, or only for small arguments, and it has no erf.

// ln 2 in two parts. The first has few digits, so its multiples are exact.
const LN2_HIGH = 0.693359375f;
const LN2_LOW = -2.12194440e-4f;
const LN2 = 0.69314718056f;
const LOG2_E = 1.44269504089f;

// e^x - 1 for |x| <= ln(2) / 2, by Taylor's series.
fn expm1_near_zero(x: f32) -> f32 {
  let tail = 1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0));
  return x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * tail)));
}

fn exp_f32(x: f32) -> f32 {
  let within = select(copysign_f32(128.0, x), x, is_below(x, 128.0));
  let power = round(within * LOG2_E);
  let rest = fence(within - power * LN2_HIGH) - power * LN2_LOW;
  return select(scaled(1.0 + expm1_near_zero(rest), i32(power)), x, is_nan(x));
}

fn expm1_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-30f) { return x; }
  if is_below(x, 0.5 * LN2) { return expm1_near_zero(x); }
  return exp_f32(x) - 1.0;
}

// log(1 + x) for 1 + x in [sqrt(1/2), sqrt(2)], by the series of 2 atanh(s).
fn log1p_near_zero(x: f32) -> f32 {
  let s = x / (2.0 + x);
  let z = s * s;
  return x - s * (x - z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

// n and r such that log |x| = n ln(2) + r, for a finite x other than 0.
fn log_parts(x: f32) -> vec2<f32> {
  let given = parts_of(x);
  let is_large = given.mantissa > 11863283u;
  let fraction = f32(given.mantissa) * select(0x1p-23f, 0x1p-24f, is_large);
  return vec2(f32(given.exponent + i32(is_large)), log1p_near_zero(fence(fraction - 1.0)));
}

fn log_f32(x: f32) -> f32 {
  if is_zero(x) { return minus_infinity(); }
  if bits(x) >= INFINITE { return select(not_a_number(), x, bits(x) == INFINITE); }
  let terms = log_parts(x);
  return terms.x * LN2_HIGH + fence(terms.y + terms.x * LN2_LOW);
}

fn log1p_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-30f) { return x; }
  if is_below(x, 0.29) { return log1p_near_zero(x); }
  return log_f32(1.0 + x);
}

// |x|^y for a finite x other than 0, and a finite y.
fn positive_power(x: f32, y: f32) -> f32 {
  if y == 0.5 { return sqrt_f32(fabs_f32(x)); }
  let terms = log_parts(x);
  let fraction = terms.y * LOG2_E;
  let estimate = y * (terms.x + fraction);
  if !is_below(estimate, 160.0) { return select(infinity(), 0.0, has_sign(estimate)); }
  // Multiplying is exact wherever the result is, as 10^2 is.
  if (y == floor(y)) & is_below(y, 17.0) & is_below(estimate, 60.0) {
    var result = 1.0;
    var square = abs(x);
    for (var rest = u32(abs(y)); rest != 0u; rest >>= 1u) {
      result *= select(1.0, square, (rest & 1u) != 0u);
      square *= square;
    }
    return select(result, divide_f32(1.0, result), has_sign(y));
  }
  // The leading half of y's digits times n is exact.
  let leading = from_bits(bits(y) & 0xfffff000u);
  let power = round(estimate);
  let rest = fence(fence(leading * terms.x - power) + fence(y - leading) * terms.x) + y * fraction;
  return scaled(1.0 + expm1_near_zero(rest * LN2), i32(power));
}

// As a float, a large integer exponent has lost the parity that decides the sign.
fn power_with_parity(x: f32, y: f32, is_odd: bool) -> f32 {
  if is_zero(y) | (bits(x) == ONE) { return 1.0; }
  let is_plain = is_finite(x) & !is_zero(x);
  let is_complex = has_sign(x) & is_plain & (bits(floor_f32(y)) != bits(y));
  if !are_ordered(x, y) | is_complex { return not_a_number(); }
  var size = select(0.0, infinity(), (magnitude(x) > ONE) != has_sign(y));
  if magnitude(x) == ONE {
    size = 1.0;
  } else if is_plain & is_finite(y) {
    size = positive_power(x, y);
  }
  // Other runtimes take the exponent as float64, in which every larger number is even.
  return select(size, negate_f32(size), has_sign(x) & is_odd & is_below(y, 0x1p53f));
}

fn pow_f32(x: f32, y: f32) -> f32 {
  let is_odd = is_below(y, 0x1p24f) && y == floor(y) && (i32(y) & 1) != 0;
  return power_with_parity(x, y, is_odd);
}

// e^-|x|.
fn decay(x: f32) -> f32 { return exp_f32(from_bits(bits(x) | SIGN)); }

fn sigmoid_f32(x: f32) -> f32 {
  let small = decay(x);
  return divide_f32(select(1.0, small, has_sign(x)), 1.0 + small);
}

fn softplus_f32(x: f32) -> f32 {
  let rest = log1p_f32(decay(x));
  return select(x + rest, rest, has_sign(x));
}

fn tanh_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-12f) | is_nan(x) { return x; }
  let grown = expm1_f32(2.0 * select(10.0, abs(x), is_below(x, 10.0)));
  return copysign_f32(divide_f32(grown, grown + 2.0), x);
}

// e^|x| / 2, which is finite for some x whose e^|x| is not.
fn half_exp(x: f32) -> f32 {
  let root = exp_f32(0.5 * fabs_f32(x));
  return fence(0.5 * root) * root;
}

fn sinh_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-12f) { return x; }
  if !is_below(x, 16.0) { return copysign_f32(half_exp(x), x); }
  let grown = expm1_f32(abs(x));
  return copysign_f32(0.5 * (grown + grown / (grown + 1.0)), x);
}

fn cosh_f32(x: f32) -> f32 {
  if !is_below(x, 16.0) { return half_exp(x); }
  let grown = exp_f32(abs(x));
  return 0.5 * (grown + divide_f32(1.0, grown));
}

fn asinh_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-12f) { return x; }
  if !is_below(x, 0x1p12f) { return copysign_f32(log_f32(fabs_f32(x)) + LN2, x); }
  return copysign_f32(log1p_f32(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x))), x);
}

fn acosh_f32(x: f32) -> f32 {
  if !at_most_f32(1.0, x) { return not_a_number(); }
  if !is_below(x, 0x1p12f) { return log_f32(x) + LN2; }
  let excess = fence(x - 1.0);
  return log1p_f32(excess + sqrt_f32(excess * (2.0 + excess)));
}

fn atanh_f32(x: f32) -> f32 {
  if is_below(x, 0x1p-12f) { return x; }
  if magnitude(x) > ONE { return not_a_number(); }
  return copysign_f32(0.5 * log1p_f32(divide_f32(2.0 * abs(x), 1.0 - abs(x))), x);
}

// erfc |x|. The polynomial is a least-squares fit to erfc(x) e^(x^2) / t on [0, 10.5], within 3e-8.
fn erfc_of_size(x: f32) -> f32 {
  let size = select(10.5, abs(x), is_below(x, 10.5));
  let t = 2.0 / (2.0 + size);
  let u = 2.0 * t - 1.0;
  var sum = 4.108767e-05f;
  sum = sum * u - 3.0881598e-05;
  sum = sum * u - 0.00030297067;
  sum = sum * u + 0.0004242997;
  sum = sum * u + 0.0015339672;
  sum = sum * u - 0.0032410426;
  sum = sum * u - 0.0107533755;
  sum = sum * u + 0.01822132;
  sum = sum * u + 0.13973592;
  sum = sum * u + 0.34358034;
  sum = sum * u + 0.51079136;
  return exp_f32(-size * size) * (t * sum);
}

fn erf_f32(x: f32) -> f32 {
  if is_nan(x) { return x; }
  if !is_below(x, 0.75) { return copysign_f32(1.0 - erfc_of_size(x), x); }
  // Taylor's series.
  let z = -x * x;
  let tail = 1.0 / 1320.0 + z * (1.0 / 9360.0 + z * (1.0 / 75600.0 + z * (1.0 / 685440.0)));
  let sum = 1.0 / 3.0 + z * (1.0 / 10.0 + z * (1.0 / 42.0 + z * (1.0 / 216.0 + z * tail)));
  return multiply_f32(x, 1.1283791671 * (1.0 + z * sum));
}

fn gelu_erf_f32(x: f32) -> f32 {
  let tail = 0.5 * erfc_of_size(x * 0.70710678119);
  return multiply_f32(x, select(1.0 - tail, tail, has_sign(x)));
}

fn gelu_tanh_f32(x: f32) -> f32 {
  let within = select(copysign_f32(16.0, x), x, is_below(x, 16.0));
  return multiply_f32(x, sigmoid_f32(1.5957691216 * within * (1.0 + 0.044715 * within * within)));
}
