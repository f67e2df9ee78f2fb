// GELU of `x + bias`, in the erf form or with TANH the tanh form. A row is `row_items` packs.

struct Args {
  T* out;
  const T* x;
  const T* bias;
  i64 items;
  i64 row_items;
};

KERNEL(bias_gelu, 1024) {
  FOR_EACH_ITEM(item, a.items) {
    i64 row = item;
    const i64 column = take_digit(row, a.row_items) * WIDTH;
    auto pack = add(load<WIDTH>(a.x + item * WIDTH), load<WIDTH>(a.bias + column));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const Wide<T> x = widen(pack.at[i]);
      pack.at[i] = narrow<T>(TANH ? gelu_tanh(x) : gelu_erf(x));
    }
    store(a.out + item * WIDTH, pack);
  }
}
