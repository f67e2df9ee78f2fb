// Convolution with a thread for each result, for groups of so few filters that a tile would idle.

fn main(group: i32, thread: i32) {
  let item = group * THREADS + thread;
  if item >= p.items { return; }
  var batch = item;
  let corner = corner_of(take_point(&batch, p.output.xyz));
  let own = take_digit(&batch, p.filters);
  let first = batch * p.x_strides.x + own / p.group_filters * p.channels * p.x_strides.y;
  var weight = own * p.channels * KERNEL.x * KERNEL.y * KERNEL.z;
  var sum = Sum();
  for (var channel = 0; channel < p.channels; channel++) {
    for (var z = 0; z < KERNEL.x; z++) {
      for (var y = 0; y < KERNEL.y; y++) {
        for (var x = 0; x < KERNEL.z; x++) {
          let point = corner + vec3(z, y, x) * p.dilations.xyz;
          var pixel = Sum();
          if is_in_image(point) {
            pixel = load_x(first + channel * p.x_strides.y + dot(point, p.image_strides.xyz));
          }
          sum += pixel * load_weights(weight);
          weight++;
        }
      }
    }
  }
  emit(item, sum);
}
