// A reduction by the host's `combine` and `identity`, of the type `Total`. `p.lanes` threads share
// each of `p.parts` parts of a result. `p.kept` and `p.folded` have a size and a stride for each
// axis, innermost first.

var<workgroup> totals: array<Total, THREADS>;

fn kept_offset(index: i32) -> i32 {
  var rest = index;
  var offset = 0;
  for (var axis = 0; axis < p.kept_rank; axis++) {
    offset += take_digit(&rest, p.kept[axis].x) * p.kept[axis].y;
  }
  return offset;
}

fn folded_offset(index: i32) -> i32 {
  var rest = index;
  var offset = 0;
  for (var axis = 0; axis < p.rank - 1; axis++) {
    offset += take_digit(&rest, p.folded[axis].x) * p.folded[axis].y;
  }
  return offset + rest * p.folded[p.rank - 1].y;
}

fn main(group: i32, thread: i32) {
  // Neighbouring threads are lanes or are results, whichever lie side by side in memory.
  let results = THREADS / p.lanes;
  let by_lane = p.by_lane != 0;
  let lane = select(thread / results, thread % p.lanes, by_lane);
  let slot = select(thread % results, thread / p.lanes, by_lane);
  var result = group;
  let part = take_digit(&result, p.parts);
  result = result * results + slot;

  var total = identity();
  if result < p.results {
    let first = kept_offset(result);
    for (var index = part * p.lanes + lane; index < p.length; index += p.parts * p.lanes) {
      total = combine(total, load_x(first + folded_offset(index)));
    }
  }
  let own = lane * results + slot;
  totals[own] = total;
  workgroupBarrier();
  for (var gap = p.lanes / 2; gap > 0; gap /= 2) {
    if lane < gap { totals[own] = combine(totals[own], totals[own + gap * results]); }
    workgroupBarrier();
  }
  if (lane == 0) & (result < p.results) {
    store_out(result * p.parts + part, finished(totals[own]));
  }
}
