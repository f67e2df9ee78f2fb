// Threads exchange values through workgroup memory alone.

@compute @workgroup_size(THREADS)
fn entry(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  enter(id, thread);
}

fn across_lanes(value: f32, thread: i32, is_maximum: bool) -> f32 {
  return across_lanes_in_memory(value, thread, is_maximum);
}
