// Rows of block-quantized weights as floats: all of them, or those that `picks` names. A pick that
// is out of range gives zeros. `groups`, if given, has each column's block.

struct Args {
  T* out;
  const unsigned char* codes;
  const T* scales;
  const Zero* zeros;
  const Index* picks;
  const int* groups;
  i64 items;
  i64 row_items;
  i64 rows;
  i64 row_bytes;
  i64 blocks;
  i64 block_size;
  double default_zero;
};

#include "blocks.cuh"

// An item is WIDTH neighbours in one block.
KERNEL(dequantize_blocks, 256) {
  FOR_EACH_ITEM(item, a.items) {
    i64 row = item;
    const unsigned first = take_digit(row, a.row_items) * WIDTH;
    if (a.picks) row = a.picks[row] < 0 ? a.picks[row] + a.rows : a.picks[row];
    Pack<T, WIDTH> pack = {};
    if (0 <= row && row < a.rows) {
      const int block = a.groups ? a.groups[first] : first / unsigned(a.block_size);
      const float zero = zero_point(a, row, block), scale = widen(a.scales[row * a.blocks + block]);
      const unsigned char* codes = a.codes + row * a.row_bytes;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) pack.at[i] = narrow<T>((code_at(codes, first + i) - zero) * scale);
    }
    store(a.out + item * WIDTH, pack);
  }
}
