// GatherElements. `p.walk` has each axis's size and its stride in `x`, innermost first. That is 0
// for the axis that is indexed, which has `p.limit` elements `p.step` apart.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  let index = index_indices(item);
  if !ensure((-p.limit <= index) & (index < p.limit)) { return; }
  var offset = select(index, index + p.limit, index < 0) * p.step;
  var rest = item;
  for (var axis = 0; axis < p.rank; axis++) {
    offset += take_digit(&rest, p.walk[axis].x) * p.walk[axis].y;
  }
  store_out(item, load_x(offset));
}
