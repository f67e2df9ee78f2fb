// Plain batched matrix multiplication, for integers and for whatever cuBLASLt turns down.
// Strides are by batch, row and column. One thread per output.

struct Args {
  T* out;
  const T* left;
  const T* right;
  i64 left_strides[3];
  i64 right_strides[3];
  i64 items;
  i64 rows;
  i64 columns;
  i64 depth;
  double alpha;
};

KERNEL(matmul, 1024) {
  FOR_EACH_ITEM(item, a.items) {
    i64 batch = item;
    const i64 column = take_digit(batch, a.columns), row = take_digit(batch, a.rows);
    const T* left = a.left + batch * a.left_strides[0] + row * a.left_strides[1];
    const T* right = a.right + batch * a.right_strides[0] + column * a.right_strides[2];
    Wide<T> total = 0;
    for (i64 i = 0; i < a.depth; ++i)
      total += widen(left[i * a.left_strides[2]]) * widen(right[i * a.right_strides[1]]);
    a.out[item] = narrow<T>(total * Wide<T>(a.alpha));
  }
}
