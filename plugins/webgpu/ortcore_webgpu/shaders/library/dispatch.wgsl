// What every kernel uses. Its own file defines `main(group, thread)`, and may define again any name
// of the library.
//
// The host declares `p`, with a field for each parameter. For a tensor `x` it defines `load_x(at)`,
// or `store_x(at, value)` if the kernel writes it, and `HAS_X`. `index_x(at)` loads an integer as
// an i32. An absent tensor loads as 0 and stores nothing.

const THREADS = 256;

// The type that products are summed in.
alias Sum = f32;

// A dispatch has at most 65,535 groups along an axis, so they are laid out in rows.
fn enter(id: vec3<u32>, thread: u32) {
  let group = i32(id.y) * p.groups_across + i32(id.x);
  if group < p.groups { main(group, i32(thread)); }
}

// Returns `rest % size` and leaves the quotient. Neither is negative.
fn take_digit(rest: ptr<function, i32>, size: i32) -> i32 {
  let quotient = i32(u32(*rest) / u32(size));
  let digit = *rest - quotient * size;
  *rest = quotient;
  return digit;
}

// Makes the host decline the call.
fn report_fault() { atomicStore(&fault_data[0], 1u); }

fn ensure(condition: bool) -> bool {
  if !condition { report_fault(); }
  return condition;
}

// Where a result goes. The host defines it again to apply elementwise operators first.
fn emit(item: i32, value: Sum) { store_out(item, value); }
