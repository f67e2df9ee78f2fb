// Max pooling, or with AVERAGE average pooling, with a thread for each result.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  var batch = item;
  let corner = corner_of(take_point(&batch, p.output.xyz));
  let channel = take_digit(&batch, p.channels);
  let plane = batch * p.x_strides.x + channel * p.x_strides.y;
  let first = taps_before(corner, vec3(0));
  let end = taps_before(corner, p.image.xyz);
  var total = select(minus_infinity(), 0.0, AVERAGE);
  for (var z = first.x; z < end.x; z++) {
    for (var y = first.y; y < end.y; y++) {
      for (var x = first.z; x < end.z; x++) {
        let point = corner + vec3(z, y, x) * p.dilations.xyz;
        total = folded(total, load_x(plane + dot(point, p.image_strides.xyz)), !AVERAGE);
      }
    }
  }
  if AVERAGE {
    // With ceil_mode a window may reach beyond the padding, and that part does not count.
    let padded = taps_before(corner, p.image.xyz + p.after.xyz);
    let count = vec3<f32>(select(end - first, padded, p.counts_padding != 0));
    total = divide_f32(total, count.x * count.y * count.z);
  }
  emit(item, total);
}
