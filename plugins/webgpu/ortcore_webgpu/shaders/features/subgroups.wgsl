// On a device with subgroups, a whole group combines its values with two barriers.

// This thread's subgroup, its place in that, and how many subgroups there are.
var<private> own_subgroup: vec3<u32>;

@compute @workgroup_size(THREADS)
fn entry(
  @builtin(workgroup_id) id: vec3<u32>,
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_invocation_id) place: u32,
  @builtin(num_subgroups) count: u32,
) {
  own_subgroup = vec3(subgroup, place, count);
  enter(id, thread);
}

// The greatest is found among integers, where NaN is not lost.
fn maximum_of_subgroup(value: f32) -> f32 {
  let rank = subgroupMax(select(rank_of(value), 0x7fc00000, is_nan(value)));
  return from_bits(u32(abs(rank)) | (u32(rank) & SIGN));
}

fn across_lanes(value: f32, thread: i32, is_maximum: bool) -> f32 {
  // Nothing says which threads share a subgroup, so several rows in a group cannot use them.
  if p.lanes < THREADS { return across_lanes_in_memory(value, thread, is_maximum); }
  let part = select(subgroupAdd(value), maximum_of_subgroup(value), is_maximum);
  workgroupBarrier();
  if own_subgroup.y == 0u { lane_values[own_subgroup.x] = part; }
  workgroupBarrier();
  var total = lane_values[0];
  for (var other = 1u; other < own_subgroup.z; other++) {
    total = folded(total, lane_values[other], is_maximum);
  }
  return total;
}
