// A window that slides over three spatial axes; a tensor with fewer has leading axes of size 1.
// `Args` has `image`, `kernel`, `output`, `steps`, `dilations`, `before` and `x_strides`.

struct Corner {
  i64 at[3];
};

// Takes the spatial digits off `item`, and returns where that output's window starts.
DEVICE Corner take_corner(const Args& a, i64& item) {
  Corner corner;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis)
    corner.at[axis] = take_digit(item, a.output[axis]) * a.steps[axis] - a.before[axis];
  return corner;
}

// Calls `visit(tap, offset)` for each position of the kernel that lies in the image.
template <class Visit>
DEVICE void for_each_tap(const Args& a, Corner corner, Visit visit) {
  for (i64 i = 0; i < a.kernel[0]; ++i) {
    const i64 z = corner.at[0] + i * a.dilations[0];
    if (z < 0 || z >= a.image[0]) continue;
    for (i64 j = 0; j < a.kernel[1]; ++j) {
      const i64 y = corner.at[1] + j * a.dilations[1];
      if (y < 0 || y >= a.image[1]) continue;
      for (i64 k = 0; k < a.kernel[2]; ++k) {
        const i64 x = corner.at[2] + k * a.dilations[2];
        if (x < 0 || x >= a.image[2]) continue;
        visit((i * a.kernel[1] + j) * a.kernel[2] + k,
              z * a.x_strides[2] + y * a.x_strides[3] + x * a.x_strides[4]);
      }
    }
  }
}
