// A window of three spatial axes. `p` has its `kernel`, `steps`, `dilations` and `before`, the
// sizes of the `image` and the `output`, and the image's `image_strides`.

// The coordinates of the last three axes of a packed tensor, outermost first.
fn take_point(rest: ptr<function, i32>, sizes: vec3<i32>) -> vec3<i32> {
  let x = take_digit(rest, sizes.z);
  let y = take_digit(rest, sizes.y);
  return vec3(take_digit(rest, sizes.x), y, x);
}

// Where the window of an output pixel starts in the image.
fn corner_of(pixel: vec3<i32>) -> vec3<i32> { return pixel * p.steps.xyz - p.before.xyz; }

fn is_in_image(point: vec3<i32>) -> bool { return all(vec3<u32>(point) < vec3<u32>(p.image.xyz)); }

// How many of a window's taps lie before a point, along each axis.
fn taps_before(corner: vec3<i32>, point: vec3<i32>) -> vec3<i32> {
  return min((max(point - corner, vec3(0)) + p.dilations.xyz - 1) / p.dilations.xyz, p.kernel.xyz);
}
