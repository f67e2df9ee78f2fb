// Softmax, or with LOGARITHM its log, over the middle axis of a packed [outer, width, inner].

const THREADS = 128;

// ONNX defines Softmax by Exp and ReduceSum in the tensor's own type, and its expected float16
// values show those roundings. Only an overflow is not copied.
fn as_defined(x: f32) -> f32 { return select(x, as_float16(x), ROUNDS && is_below(x, 65504.0)); }

fn main(group: i32, thread: i32) {
  let lane = thread % p.lanes;
  var outer = group * (THREADS / p.lanes) + thread / p.lanes;
  let width = select(0, p.width, outer < p.rows);
  let inner = take_digit(&outer, p.inner);
  let start = outer * p.width * p.inner + inner;

  var peak = minus_infinity();
  for (var i = lane; i < width; i += p.lanes) {
    peak = maximum_f32(peak, load_x(start + i * p.inner));
  }
  peak = maximum_of_lanes(peak, thread);

  // The log leaves the peaks out of the sum and adds them last, so that log1p sees a small rest.
  var total = 0.0;
  var peaks = 0.0;
  for (var i = lane; i < width; i += p.lanes) {
    let shifted = load_x(start + i * p.inner) - peak;
    if LOGARITHM && is_zero(shifted) {
      peaks += 1.0;
    } else {
      total += as_defined(exp_f32(shifted));
    }
  }
  total = as_defined(sum_of_lanes(total, thread));
  if LOGARITHM { total = log1p_f32(total + fence(sum_of_lanes(peaks, thread) - 1.0)); }

  for (var i = lane; i < width; i += p.lanes) {
    let shifted = fence(load_x(start + i * p.inner) - peak);
    if LOGARITHM {
      store_out(start + i * p.inner, shifted - total);
    } else {
      store_out(start + i * p.inner, divide_f32(as_defined(exp_f32(shifted)), total));
    }
  }
}
