// Attention as the kit's `Scoring` defines it, with no stored scores: the softmax is built up a
// tile of keys at a time. Strides are by batch, head, position and column.
//
// The `p.group` query heads that share a head of K and V are taken together, so that it is read
// once: a row is a query of one of them. A workgroup takes ROWS rows. Heads have at most 64 *
// WIDTHS columns.
//
// It takes one of `p.parts` of their keys. With several it writes `partial`, for merge_parts.wgsl.

const THREADS = 64;
const ROWS = 8;
// Keys pass through workgroup memory in so many columns at a time, so that loads are coalesced.
const CHUNK = 16;

// One value for each row.
alias Rows = mat2x4<f32>;

var<workgroup> queries: array<f32, 64 * WIDTHS * ROWS>;
var<workgroup> key_chunk: array<f32, THREADS * (CHUNK + 1)>;
// By key and row: the products, then the scores, then the weights.
var<workgroup> scores: array<f32, THREADS * ROWS>;
// What each thread has found for the row `thread % ROWS`.
var<workgroup> shares: array<f32, THREADS>;
var<workgroup> factors: array<f32, ROWS>;

struct Row {
  head: i32,
  query: i32,
  // The keys that it sees.
  first: i32,
  end: i32,
}

fn end_of_keys(batch: i32) -> i32 {
  return select(p.keys, clamp(index_last_keys(batch), -1, p.keys - 1) + 1, HAS_LAST_KEYS);
}

// A row beyond the last is given the last one's place, so that it may be read.
fn row_at(kv_head: i32, number: i32, end: i32) -> Row {
  var query = min(number, p.queries * p.group - 1);
  let head = kv_head * p.group + take_digit(&query, p.group);
  var position = query + select(p.first_position, end - p.queries, p.first_position < 0);
  if HAS_LAST_KEYS { position = min(position, end - 1); }
  let first = select(max(position - p.left, 0), 0, p.left < 0);
  return Row(head, query, first, select(min(position + p.right + 1, end), end, p.right < 0));
}

fn offset_of(strides: vec4<i32>, batch: i32, row: Row, column: i32) -> i32 {
  return dot(strides, vec4(batch, row.head, row.query, column));
}

fn queries_at(column: i32) -> Rows {
  let at = column * ROWS;
  return Rows(
    queries[at], queries[at + 1], queries[at + 2], queries[at + 3],
    queries[at + 4], queries[at + 5], queries[at + 6], queries[at + 7],
  );
}

fn weights_at(key: i32) -> Rows {
  let at = key * ROWS;
  return Rows(
    scores[at], scores[at + 1], scores[at + 2], scores[at + 3],
    scores[at + 4], scores[at + 5], scores[at + 6], scores[at + 7],
  );
}

fn times_factors(sums: Rows) -> Rows {
  return Rows(
    sums[0] * vec4(factors[0], factors[1], factors[2], factors[3]),
    sums[1] * vec4(factors[4], factors[5], factors[6], factors[7]),
  );
}

// Each thread multiplies one key, of the `count` that start at `keys`, by all rows.
fn multiply_keys(keys: i32, count: i32, thread: i32) {
  var products = Rows();
  for (var start = 0; start < p.head_size; start += CHUNK) {
    let width = min(p.head_size - start, CHUNK);
    let own = thread % CHUNK;
    for (var key = thread / CHUNK; (key < count) & (own < width); key += THREADS / CHUNK) {
      let at = keys + key * p.k_strides.z + (start + own) * p.k_strides.w;
      key_chunk[key * (CHUNK + 1) + own] = load_k(at) * p.k_scale;
    }
    workgroupBarrier();
    if thread < count {
      for (var column = 0; column < width; column++) {
        products += queries_at(start + column) * key_chunk[thread * (CHUNK + 1) + column];
      }
    }
    workgroupBarrier();
  }
  for (var row = 0; row < ROWS; row++) { scores[thread * ROWS + row] = products[row / 4][row % 4]; }
  workgroupBarrier();
}

fn score_of(product: f32, batch: i32, row: Row, key: i32) -> f32 {
  if (key < row.first) | (key >= row.end) { return minus_infinity(); }
  var score = fence(product * p.scale / p.divisor);
  if IS_CAPPED { score = p.softcap * tanh_f32(score / p.softcap); }
  if HAS_MASK { score = fence(score + load_mask(offset_of(p.mask_strides, batch, row, key))); }
  return score;
}

// Combines the shares of the threads that have this one's row.
fn across_row(share: f32, thread: i32, is_maximum: bool) -> f32 {
  shares[thread] = share;
  workgroupBarrier();
  var total = shares[thread % ROWS];
  for (var other = thread % ROWS + ROWS; other < THREADS; other += ROWS) {
    total = folded(total, shares[other], is_maximum);
  }
  return total;
}

// A part of a row is its weighted sums of V, then its greatest score and the sum of its weights.
fn partial_at(batch: i32, row: Row, part: i32) -> i32 {
  let number = (batch * p.queries + row.query) * p.kv_heads * p.group + row.head;
  return (number * p.parts + part) * (p.value_size + 2);
}

// While every key so far is hidden, subtracting the peak would give NaN.
fn shift_for(peak: f32) -> f32 { return select(peak, 0.0, bits(peak) == (SIGN | INFINITE)); }

// Weights of 0 still give NaN with a value that is not finite.
fn unweighted(batch: i32, row: Row, column: i32) -> f32 {
  let values = dot(vec4(batch, row.head / p.group, 0, column), p.v_strides);
  for (var key = row.first; key < row.end; key++) {
    if !is_finite(load_v(values + key * p.v_strides.z)) { return not_a_number(); }
  }
  return 0.0;
}

fn store_mean(batch: i32, row: Row, column: i32, sum: f32, total: f32) {
  let is_blind = is_zero(total) & (p.zero_blind + p.zero_nans != 0);
  var mean = divide_f32(sum, total);
  if is_blind | (is_nan(total) & (p.zero_nans != 0)) { mean = unweighted(batch, row, column); }
  store_out(offset_of(p.out_strides, batch, row, column), mean);
}

fn main(group: i32, thread: i32) {
  var batch = group;
  let part = take_digit(&batch, p.parts);
  let first_row = take_digit(&batch, (p.queries * p.group + ROWS - 1) / ROWS) * ROWS;
  let kv_head = take_digit(&batch, p.kv_heads);
  let end = end_of_keys(batch);
  let row = row_at(kv_head, first_row + thread % ROWS, end);
  for (var column = thread / ROWS; column < p.head_size; column += THREADS / ROWS) {
    let value = load_q(offset_of(p.q_strides, batch, row, column));
    queries[column * ROWS + thread % ROWS] = value * p.q_scale;
  }
  workgroupBarrier();

  // A head's sink takes a share of the softmax as one more key would, and has no value.
  var peak = select(minus_infinity(), load_sinks(row.head), HAS_SINKS && part == 0);
  var total = select(0.0, 1.0, HAS_SINKS && part == 0 && thread < ROWS);
  var sums: array<Rows, WIDTHS>;
  let first = row_at(kv_head, first_row, end).first + part * THREADS;
  let stop = row_at(kv_head, first_row + ROWS - 1, end).end;
  for (var start = first; start < stop; start += p.parts * THREADS) {
    let count = min(stop - start, THREADS);
    let place = vec3(batch, kv_head, start);
    multiply_keys(dot(place, p.k_strides.xyz), count, thread);

    var highest = peak;
    for (var at = thread; at < count * ROWS; at += THREADS) {
      scores[at] = score_of(scores[at], batch, row, start + at / ROWS);
      highest = maximum_f32(highest, scores[at]);
    }
    highest = across_row(highest, thread, true);
    let shift = shift_for(highest);
    let factor = exp_f32(peak - shift);
    peak = highest;
    total *= factor;
    for (var at = thread; at < count * ROWS; at += THREADS) {
      scores[at] = exp_f32(scores[at] - shift);
      total += scores[at];
    }
    if thread < ROWS { factors[thread] = factor; }
    workgroupBarrier();

    for (var slot = 0; slot < WIDTHS; slot++) {
      let column = slot * THREADS + thread;
      var sum = times_factors(sums[slot]);
      let values = dot(vec4(place, column), p.v_strides);
      for (var key = 0; (key < count) & (column < p.value_size); key++) {
        sum += weights_at(key) * load_v(values + key * p.v_strides.z);
      }
      sums[slot] = sum;
    }
    workgroupBarrier();
  }

  total = across_row(total, thread, false);
  if thread < ROWS { factors[thread] = total; }
  workgroupBarrier();
  let row_count = min(p.queries * p.group - first_row, ROWS);
  if (p.parts > 1) & (thread < row_count) {
    store_partial(partial_at(batch, row, part) + p.value_size, peak);
    store_partial(partial_at(batch, row, part) + p.value_size + 1, total);
  }
  for (var number = 0; number < row_count; number++) {
    let own = row_at(kv_head, first_row + number, end);
    for (var slot = 0; slot * THREADS + thread < p.value_size; slot++) {
      let column = slot * THREADS + thread;
      let sum = sums[slot][number / 4][number % 4];
      if p.parts > 1 {
        store_partial(partial_at(batch, own, part) + column, sum);
      } else {
        store_mean(batch, own, column, sum, factors[number]);
      }
    }
  }
}
