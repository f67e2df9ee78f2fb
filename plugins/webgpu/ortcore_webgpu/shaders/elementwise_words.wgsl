// A chain by itself, whose results are smaller than a word. A thread computes the PER_WORD items of
// a word, and stores them at once if `p.is_packed` says that they share one.

fn main(group: i32, thread: i32) {
  let first = (group * THREADS + thread) * PER_WORD;
  let count = min(p.items - first, PER_WORD);
  let is_whole = (p.is_packed != 0) & (count == PER_WORD);
  var word = 0u;
  for (var lane = 0; lane < count; lane++) {
    let at = locate(first + lane);
    let value = chain(first + lane, at, 0.0);
    if is_whole {
      word |= encode_out(value) << u32(lane * 32 / PER_WORD);
    } else {
      store_out(at.first.y, value);
    }
  }
  if is_whole { atomicStore(&out_data[(p.out_start + first) / PER_WORD], word); }
}
