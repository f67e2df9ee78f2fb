// For each place that a scatter writes, one more than the number of its last update. `out` starts
// as zeros, and `places` are in range.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item < p.items { atomicMax(&out_data[p.out_start + load_places(item)], u32(item + 1)); }
}
