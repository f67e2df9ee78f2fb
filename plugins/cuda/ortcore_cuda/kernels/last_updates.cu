// For a scatter: the number, from 1, of the last update to each place. `last` starts as zeros.

struct Args {
  T* last;
  const T* places;
  i64 items;
};

KERNEL(last_updates, 256) {
  FOR_EACH_ITEM(item, a.items) atomicMax(a.last + a.places[item], T(item + 1));
}
