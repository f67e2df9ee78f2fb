// Matrix multiplication in tiles. A group computes a square of 4 * SIDE, and a thread 4 by 4 of
// that. A thread's rows and columns are SIDE apart, so that neighbours load and store neighbours.
//
// Another file gives the operands: `choose(batch, rows, columns)` picks four of each, whose
// elements at a depth are then `left_at(k)` and `right_at(k)`. `finish` takes each sum.

const THREADS = SIDE * SIDE;
const DEPTH = 16;
// With an odd pitch, threads that store along the depth use different banks of memory.
const PITCH = SIDE + 1;
const SPREAD = vec4<i32>(0, 1, 2, 3) * SIDE;

var<workgroup> left_tile: array<vec4<Sum>, DEPTH * PITCH>;
var<workgroup> right_tile: array<vec4<Sum>, DEPTH * PITCH>;

// A thread's four rows.
struct Sums {
  first: vec4<Sum>,
  second: vec4<Sum>,
  third: vec4<Sum>,
  fourth: vec4<Sum>,
}

fn after_one(sums: Sums, own: vec2<i32>, k: i32) -> Sums {
  let left = left_tile[k * PITCH + own.y];
  let right = right_tile[k * PITCH + own.x];
  return Sums(
    sums.first + left.x * right,
    sums.second + left.y * right,
    sums.third + left.z * right,
    sums.fourth + left.w * right,
  );
}

// Spelled out, since wgpu gives every loop a counter that may keep a compiler from unrolling it.
fn after_four(sums: Sums, own: vec2<i32>, k: i32) -> Sums {
  let halfway = after_one(after_one(sums, own, k), own, k + 1);
  return after_one(after_one(halfway, own, k + 2), own, k + 3);
}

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

  var sums = Sums();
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
    sums = after_four(after_four(after_four(after_four(sums, own, 0), own, 4), own, 8), own, 12);
    workgroupBarrier();
  }

  // The sums move up in turn, since an array that is indexed in a loop would leave the registers.
  for (var row = first_row + own.y; row < min(first_row + 4 * SIDE, p.rows); row += SIDE) {
    let end = min(first_column + 4 * SIDE, p.columns);
    for (var column = first_column + own.x; column < end; column += SIDE) {
      finish(batch, row, column, sums.first.x);
      sums.first = sums.first.yzwx;
    }
    sums = Sums(sums.second, sums.third, sums.fourth, sums.fourth);
  }
}
