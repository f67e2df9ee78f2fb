// Rows of codes of BITS bits, the first in a byte's lowest, with a scale and a zero point for each
// block. `Args` has `codes`, `scales`, `zeros`, `row_bytes`, `blocks` and `default_zero`. Zero
// points are packed as the codes are, or with FLOAT_ZEROS are floats; they may be null.

constexpr unsigned CODE_MASK = (1u << BITS) - 1;

DEVICE unsigned code_at(const unsigned char* row, unsigned index) {
  return row[index / (8 / BITS)] >> index % (8 / BITS) * BITS & CODE_MASK;
}

DEVICE float zero_point(const Args& a, i64 row, int block) {
  if (!a.zeros) return a.default_zero;
#if FLOAT_ZEROS
  return widen(a.zeros[row * a.blocks + block]);
#else
  return code_at(a.zeros + row * ((a.blocks * BITS + 7) >> 3), block);
#endif
}
