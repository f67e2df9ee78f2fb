// Copies slices from [outer, slices, inner]. Each pick is `p.depth` indices, for axes of
// `p.limits`. Of a table that no binding holds, `x` is the `p.count` slices from `p.first` on.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  var outer = item;
  let inner = take_digit(&outer, p.inner);
  var pick = take_digit(&outer, p.picks);
  pick += select(0, outer * p.picks, p.batched != 0);
  var slice = 0;
  for (var axis = 0; axis < p.depth; axis++) {
    let limit = p.limits[axis / 4][axis % 4];
    let index = index_indices(pick * p.depth + axis);
    if !ensure((-limit <= index) & (index < limit)) { return; }
    slice = slice * limit + select(index, index + limit, index < 0);
  }
  slice -= p.first;
  if u32(slice) < u32(p.count) {
    store_out(item, load_x(dot(vec3(outer, slice, inner), p.x_strides.xyz)));
  }
}
