// A chain of elementwise operators, alone or on the result of another kernel. The host generates
// `chain(item, at, product)`, which loads the tensors `in0` to `in5` and computes one element.

// Where an item is in each tensor: `first` has `out`, `in0` and `in1` after one unused lane.
struct Offsets {
  first: vec4<i32>,
  second: vec4<i32>,
}

// `p.walk` has two vectors for each of `p.rank` axes, innermost first: the size, then the strides.
fn locate(item: i32) -> Offsets {
  var rest = item;
  var at = Offsets();
  for (var axis = 0; axis < p.rank - 1; axis++) {
    let digit = take_digit(&rest, p.walk[2 * axis].x);
    at.first += digit * p.walk[2 * axis];
    at.second += digit * p.walk[2 * axis + 1];
  }
  let last = 2 * (p.rank - 1);
  return Offsets(at.first + rest * p.walk[last], at.second + rest * p.walk[last + 1]);
}

fn emit(item: i32, value: Sum) {
  let at = locate(item);
  store_out(at.first.y, chain(item, at, value));
}
