// Sums packed columns, [planes, taps, windows], into the image that the windows slide over. This is
// Col2Im, and the second half of ConvTranspose. A thread gathers one pixel.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  var plane = item;
  let point = take_point(&plane, p.image.xyz) + p.before.xyz;
  // Other taps would belong to windows beyond the last or before the first.
  let first = taps_before(vec3(0), point - (p.output.xyz - 1) * p.steps.xyz);
  let end = taps_before(vec3(0), point + 1);
  var sum = 0.0;
  for (var z = first.x; z < end.x; z++) {
    for (var y = first.y; y < end.y; y++) {
      for (var x = first.z; x < end.z; x++) {
        let start = point - vec3(z, y, x) * p.dilations.xyz;
        let window = start / p.steps.xyz;
        if all(window * p.steps.xyz == start) {
          let tap = ((plane * p.kernel.x + z) * p.kernel.y + y) * p.kernel.z + x;
          let row = (tap * p.output.x + window.x) * p.output.y + window.y;
          sum += load_columns(row * p.output.z + window.z);
        }
      }
    }
  }
  emit(item, sum);
}
