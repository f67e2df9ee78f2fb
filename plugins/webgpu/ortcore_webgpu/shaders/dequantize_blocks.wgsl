// Rows of block-quantized weights as floats: all of them, or those that `picks` names. A pick that
// is out of range gives zeros. `groups`, if given, has each column's block.
//
// Of weights that no binding holds, these are the `p.count` rows from `p.first` on.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  var row = item;
  let column = take_digit(&row, p.depth);
  if HAS_PICKS { row = index_picks(row); }
  if row < 0 { row += p.rows; }
  if u32(row) >= u32(p.rows) { store_out(item, 0.0); }
  row -= p.first;
  if u32(row) >= u32(p.count) { return; }
  let block = select(column / BLOCK_SIZE, index_groups(column), HAS_GROUPS);
  let code = code_in(u32(load_codes(row * p.row_bytes + column / PER_BYTE)), column);
  store_out(item, (code - zero_point(row, block)) * scale_of(row, block));
}
