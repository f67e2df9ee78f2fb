// Combining a value over the `p.lanes` neighbouring threads that share a row. That is a power of
// two, and every thread of the group must make the call.

var<workgroup> lane_values: array<f32, THREADS>;

fn folded(x: f32, y: f32, is_maximum: bool) -> f32 {
  return select(x + y, maximum_f32(x, y), is_maximum);
}

fn across_lanes_in_memory(value: f32, thread: i32, is_maximum: bool) -> f32 {
  let lane = thread & (p.lanes - 1);
  workgroupBarrier();
  lane_values[thread] = value;
  workgroupBarrier();
  for (var gap = p.lanes / 2; gap > 0; gap /= 2) {
    if lane < gap {
      lane_values[thread] = folded(lane_values[thread], lane_values[thread + gap], is_maximum);
    }
    workgroupBarrier();
  }
  return lane_values[thread - lane];
}

fn sum_of_lanes(value: f32, thread: i32) -> f32 { return across_lanes(value, thread, false); }
fn maximum_of_lanes(value: f32, thread: i32) -> f32 { return across_lanes(value, thread, true); }
