// GatherElements. `strides` are the data's, with 0 for the gathered axis, whose own is `step`.
// An index out of range reads nothing, gives zero and sets `fault`.

struct Args {
  T* out;
  const T* data;
  const Index* indices;
  int* fault;
  i64 items;
  i64 limit;
  i64 step;
  i64 rank;
  i64 sizes[MAX_RANK];
  i64 strides[MAX_RANK];
};

KERNEL(gather_elements, 1024) {
  FOR_EACH_ITEM(item, a.items) {
    const i64 at = a.indices[item];
    const bool inside = -a.limit <= at && at < a.limit;
    if (!inside && a.fault) *a.fault = 1;
    const T* line = a.data + offset_of(item, a.rank, a.sizes, a.strides);
    a.out[item] = inside ? line[(at < 0 ? at + a.limit : at) * a.step] : T(0);
  }
}
