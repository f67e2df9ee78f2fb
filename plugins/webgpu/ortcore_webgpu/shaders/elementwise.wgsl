// A chain by itself, with a thread for each item.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item < p.items { emit(item, 0.0); }
}
