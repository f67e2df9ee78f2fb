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

// How many of the kernel's positions along an axis lie before `edge`.
DEVICE i64 taps_before(const Args& a, Corner corner, int axis, i64 edge) {
  const i64 room = edge - corner.at[axis], step = a.dilations[axis];
  return room <= 0 ? 0 : Min()(a.kernel[axis], step == 1 ? room : (room - 1) / step + 1);
}

// Calls `visit(tap, offset)` for each position of the kernel that lies in the image. The others
// cost nothing, however large the window.
template <class Visit>
DEVICE void for_each_tap(const Args& a, Corner corner, Visit visit) {
  i64 first[3], end[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    first[axis] = taps_before(a, corner, axis, 0);
    end[axis] = taps_before(a, corner, axis, a.image[axis]);
  }
  const auto offset = [&](int axis, i64 tap) {
    return (corner.at[axis] + tap * a.dilations[axis]) * a.x_strides[2 + axis];
  };
  for (i64 i = first[0]; i < end[0]; ++i)
    for (i64 j = first[1]; j < end[1]; ++j)
      for (i64 k = first[2]; k < end[2]; ++k)
        visit((i * a.kernel[1] + j) * a.kernel[2] + k, offset(0, i) + offset(1, j) + offset(2, k));
}
