// Layer normalization of `x + skip + bias`, or without CENTRED, RMS normalization. `skip` repeats
// after `p.skip_rows` rows. The host's `rounded` gives a sum as the tensors' type would hold it.

const THREADS = 128;

// Each pass calls this again: by then the row is in the cache.
fn element(row: i32, column: i32) -> f32 {
  var value = load_x(row * p.width + column);
  if HAS_SKIP { value = rounded(fence(value + load_skip(row % p.skip_rows * p.width + column))); }
  if HAS_BIAS { value = rounded(fence(value + load_bias(column))); }
  return value;
}

fn main(group: i32, thread: i32) {
  let lane = thread % p.lanes;
  let row = group * (THREADS / p.lanes) + thread / p.lanes;
  let width = select(0, p.width, row < p.rows);

  var mean = 0.0;
  if CENTRED {
    for (var column = lane; column < width; column += p.lanes) { mean += element(row, column); }
    mean = divide_f32(sum_of_lanes(mean, thread), f32(p.width));
  }

  // A second pass, since the mean of squares less the squared mean cancels.
  var squares = 0.0;
  for (var column = lane; column < width; column += p.lanes) {
    let deviation = fence(element(row, column) - mean);
    squares += deviation * deviation;
  }
  let variance = divide_f32(sum_of_lanes(squares, thread), f32(p.width));
  let scale = divide_f32(1.0, sqrt_f32(variance + p.epsilon));

  for (var column = lane; column < width; column += p.lanes) {
    let value = element(row, column);
    var y = fence(fence(value - mean) * scale);
    if HAS_GAMMA { y *= load_gamma(column); }
    if HAS_BETA { y += load_beta(column); }
    store_out(row * p.width + column, y);
    store_total(row * p.width + column, value);
  }
  if (lane == 0) & (row < p.rows) {
    store_mean(row, mean);
    store_inverse_deviation(row, scale);
  }
}
