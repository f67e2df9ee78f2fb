// One axis of Resize: each new pixel is a weighted sum of `p.taps` old ones. `pixels` and `weights`
// are packed [taps, size], and the strides are by what is before the axis, along it, and after it.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  var outer = item;
  let inner = take_digit(&outer, p.inner);
  let pixel = take_digit(&outer, p.size);
  let line = outer * p.x_strides.x + inner * p.x_strides.z;
  var sum = 0.0;
  for (var tap = pixel; tap < p.taps * p.size; tap += p.size) {
    sum += load_weights(tap) * load_x(line + load_pixels(tap) * p.x_strides.y);
  }
  emit(item, sum);
}
