// Makes the right operand of matrices.wgsl the patches of an image, which are never stored. A
// column is an output pixel, and the depth runs over channels and the taps of a KERNEL of constant
// size.

var<private> corners: array<vec3<i32>, 4>;
var<private> first_channel: i32;

fn corner_of_column(column: i32) -> vec3<i32> {
  var rest = column;
  return corner_of(take_point(&rest, p.output.xyz));
}

fn choose(batch: i32, rows: vec4<i32>, columns: vec4<i32>) {
  left_lines = batch_offset(batch, p.left_strides) + rows * p.left_strides.z;
  first_channel = batch_offset(batch, p.right_strides);
  corners = array(
    corner_of_column(columns.x),
    corner_of_column(columns.y),
    corner_of_column(columns.z),
    corner_of_column(columns.w),
  );
}

fn pixel_at(channel: i32, point: vec3<i32>) -> Sum {
  if !is_in_image(point) { return Sum(); }
  return load_right(channel + dot(point, p.image_strides.xyz));
}

fn right_at(k: i32) -> vec4<Sum> {
  var rest = k;
  let tap = take_point(&rest, KERNEL) * p.dilations.xyz;
  let channel = first_channel + rest * p.right_strides.z;
  return vec4(
    pixel_at(channel, corners[0] + tap),
    pixel_at(channel, corners[1] + tap),
    pixel_at(channel, corners[2] + tap),
    pixel_at(channel, corners[3] + tap),
  );
}
