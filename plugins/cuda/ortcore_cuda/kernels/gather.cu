// Gather and GatherND: out[outer, pick, inner] = data[outer, indices[pick, :], inner], where an
// index has `depth` components. With `batched`, each `outer` has indices of its own.
// An index out of range reads nothing, gives zeros and sets `fault`.

struct Args {
  T* out;
  const T* data;
  const Index* indices;
  int* fault;
  i64 items;
  i64 picks;
  i64 inner_items;
  i64 batched;
  i64 depth;
  i64 limits[MAX_RANK];
};

KERNEL(gather, 1024) {
  FOR_EACH_ITEM(item, a.items) {
    i64 row = item;
    const i64 inner = take_digit(row, a.inner_items);
    const i64 pick = take_digit(row, a.picks);
    const Index* index = a.indices + ((a.batched ? row * a.picks : 0) + pick) * a.depth;
    bool inside = true;
    for (int axis = 0; axis < a.depth && inside; ++axis) {
      const i64 at = index[axis], limit = a.limits[axis];
      inside = -limit <= at && at < limit;
      if (inside) row = row * limit + (at < 0 ? at + limit : at);
    }
    Pack<T, WIDTH> pack = {};
    if (inside) pack = load<WIDTH>(a.data + (row * a.inner_items + inner) * WIDTH);
    else if (a.fault) *a.fault = 1;
    store(a.out + item * WIDTH, pack);
  }
}
