// Matrix multiplication for a few rows, as in decoding, where the time goes to reading the weights.
// A group computes 4 * p.lines columns of one row. Each line's threads share out the depth.
//
// The operands are those of tiled.wgsl, with `products_at(k)`: four columns' sums over STEP depths.

const THREADS = 128;

var<workgroup> partial: array<vec4<Sum>, THREADS>;

fn main(group: i32, thread: i32) {
  var batch = group;
  let row = take_digit(&batch, p.rows);
  let width = 4 * p.lines;
  let first_column = take_digit(&batch, (p.columns + width - 1) / width) * width;
  let parts = THREADS / p.lines;
  let by_depth = p.right_by_depth != 0;
  let line = select(thread % p.lines, thread / parts, by_depth);
  let part = select(thread / p.lines, thread % parts, by_depth);
  let columns = first_column + line + vec4(0, 1, 2, 3) * p.lines;
  choose(batch, vec4(row), min(columns, vec4(p.columns - 1)));

  var sums = vec4<Sum>();
  for (var k = part * STEP; k < p.depth; k += parts * STEP) { sums += products_at(k); }
  partial[part * p.lines + line] = sums;
  workgroupBarrier();

  if (thread < width) & (first_column + thread < p.columns) {
    var total = Sum();
    for (var other = 0; other < parts; other++) {
      total += partial[other * p.lines + thread % p.lines][thread / p.lines];
    }
    finish(batch, row, first_column + thread, total);
  }
}
