// Matrix multiplication in tiles. A group computes a square of 4 * SIDE, and a thread 4 by 4 of that.
// A thread's rows and columns are SIDE apart, so that neighbours load and store neighbours.
//
// Another file gives the operands: `choose(batch, rows, columns)` picks four of each, whose elements
// at a depth are then `left_at(k)` and `right_at(k)`. `finish` takes each sum.

const THREADS = SIDE * SIDE;
const DEPTH = 16;
// With an odd pitch, threads that store along the depth use different banks of memory.
const PITCH = SIDE + 1;
const SPREAD = vec4<i32>(0, 1, 2, 3) * SIDE;

var<workgroup> left_tile: array<vec4<Sum>, DEPTH * PITCH>;
var<workgroup> right_tile: array<vec4<Sum>, DEPTH * PITCH>;

fn main(group: i32, thread: i32) {
  var batch = group;
  let first_column = take_digit(&batch, (p.columns + 4 * SIDE - 1) / (4 * SIDE)) * 4 * SIDE;
  let first_row = take_digit(&batch, (p.rows + 4 * SIDE - 1) / (4 * SIDE)) * 4 * SIDE;
  let own = vec2(thread % SIDE, thread / SIDE);
  // The line that this thread loads, and its first depth. Neighbours follow the operand's memory.
  let left_part = select(own, own.yx, p.left_by_depth != 0);
  let right_part = select(own, own.yx, p.right_by_depth != 0);
  choose(
    batch,
    min(first_row + left_part.x + SPREAD, vec4(p.rows - 1)),
    min(first_column + right_part.x + SPREAD, vec4(p.columns - 1)),
  );

  var sums0 = vec4<Sum>();
  var sums1 = vec4<Sum>();
  var sums2 = vec4<Sum>();
  var sums3 = vec4<Sum>();
  for (var start = 0; start < p.depth; start += DEPTH) {
    for (var k = left_part.y; k < DEPTH; k += SIDE) {
      let values = left_at(min(start + k, p.depth - 1));
      left_tile[k * PITCH + left_part.x] = select(vec4<Sum>(), values, start + k < p.depth);
    }
    for (var k = right_part.y; k < DEPTH; k += SIDE) {
      let values = right_at(min(start + k, p.depth - 1));
      right_tile[k * PITCH + right_part.x] = select(vec4<Sum>(), values, start + k < p.depth);
    }
    workgroupBarrier();
    for (var k = 0; k < DEPTH; k++) {
      let left = left_tile[k * PITCH + own.y];
      let right = right_tile[k * PITCH + own.x];
      sums0 += left.x * right;
      sums1 += left.y * right;
      sums2 += left.z * right;
      sums3 += left.w * right;
    }
    workgroupBarrier();
  }

  // The sums move up in turn, since an array that is indexed in a loop would leave the registers.
  for (var row = first_row + own.y; row < min(first_row + 4 * SIDE, p.rows); row += SIDE) {
    let end = min(first_column + 4 * SIDE, p.columns);
    for (var column = first_column + own.x; column < end; column += SIDE) {
      finish(batch, row, column, sums0.x);
      sums0 = sums0.yzwx;
    }
    sums0 = sums1;
    sums1 = sums2;
    sums2 = sums3;
  }
}
