// The operands of `alpha * left @ right + bias`. A batch is two axes, the second of
// `p.inner_batch`. Strides are by both of those, then by row and by column.

const STEP = 1;

var<private> left_lines: vec4<i32>;
var<private> right_lines: vec4<i32>;

fn batch_offset(batch: i32, strides: vec4<i32>) -> i32 {
  var outer = batch;
  let inner = take_digit(&outer, p.inner_batch);
  return outer * strides.x + inner * strides.y;
}

fn choose(batch: i32, rows: vec4<i32>, columns: vec4<i32>) {
  left_lines = batch_offset(batch, p.left_strides) + rows * p.left_strides.z;
  right_lines = batch_offset(batch, p.right_strides) + columns * p.right_strides.w;
}

fn left_at(k: i32) -> vec4<Sum> {
  let at = left_lines + k * p.left_strides.w;
  return vec4(load_left(at.x), load_left(at.y), load_left(at.z), load_left(at.w));
}

fn right_at(k: i32) -> vec4<Sum> {
  let at = right_lines + k * p.right_strides.z;
  return vec4(load_right(at.x), load_right(at.y), load_right(at.z), load_right(at.w));
}

fn products_at(k: i32) -> vec4<Sum> { return left_at(k).x * right_at(k); }

fn finish(batch: i32, row: i32, column: i32, sum: Sum) {
  let item = batch_offset(batch, p.out_strides) + row * p.out_strides.z + column;
  emit(item, sum * Sum(p.alpha) + Sum(load_bias(column)));
}
