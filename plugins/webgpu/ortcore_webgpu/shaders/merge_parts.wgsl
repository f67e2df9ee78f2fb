// Replaces the `main` of attention.wgsl, to combine the parts that it wrote. A group takes one row.

fn main(group: i32, thread: i32) {
  var batch = group;
  let number = take_digit(&batch, p.queries * p.group);
  let kv_head = take_digit(&batch, p.kv_heads);
  let row = row_at(kv_head, number, end_of_keys(batch));
  var peak = minus_infinity();
  for (var part = 0; part < p.parts; part++) {
    peak = maximum_f32(peak, load_partial(partial_at(batch, row, part) + p.value_size));
  }
  for (var column = thread; column < p.value_size; column += THREADS) {
    var sum = 0.0;
    var total = 0.0;
    for (var part = 0; part < p.parts; part++) {
      let at = partial_at(batch, row, part);
      let factor = exp_f32(load_partial(at + p.value_size) - shift_for(peak));
      sum += factor * load_partial(at + column);
      total += factor * load_partial(at + p.value_size + 1);
    }
    store_mean(batch, row, column, sum, total);
  }
}
