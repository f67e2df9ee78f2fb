// Running totals along the middle axis of [outer, length, inner], by the host's `combine` and
// `identity`. Each of a line's `p.lanes` threads takes one stretch of it.

var<workgroup> totals: array<Total, THREADS>;

fn main(group: i32, thread: i32) {
  let lane = thread % p.lanes;
  let line = group * (THREADS / p.lanes) + thread / p.lanes;
  var outer = line;
  let inner = take_digit(&outer, p.inner);
  let source = outer * p.x_strides.x + inner * p.x_strides.z;
  let destination = outer * p.out_strides.x + inner * p.out_strides.z;
  let stretch = (p.length + p.lanes - 1) / p.lanes;
  let end = select(0, min((lane + 1) * stretch, p.length), line < p.lines);

  var total = identity();
  if lane + 1 < p.lanes {
    for (var at = lane * stretch; at < end; at++) {
      total = combine(total, load_x(source + at * p.x_strides.y));
    }
  }
  totals[thread] = total;
  workgroupBarrier();

  total = identity();
  for (var other = thread - lane; other < thread; other++) {
    total = combine(total, totals[other]);
  }
  for (var at = lane * stretch; at < end; at++) {
    let next = combine(total, load_x(source + at * p.x_strides.y));
    store_out(destination + at * p.out_strides.y, select(next, total, p.exclusive != 0));
    total = next;
  }
}
