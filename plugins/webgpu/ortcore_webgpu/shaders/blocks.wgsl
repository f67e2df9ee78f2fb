// The kit's `BlockWeights`: rows of codes of BITS bits, with a scale and a zero point for each
// block.

const CODE_MASK = (1u << u32(BITS)) - 1u;
const PER_BYTE = 8 / BITS;

fn code_in(byte: u32, index: i32) -> f32 {
  return f32((byte >> u32(index % PER_BYTE * BITS)) & CODE_MASK);
}

fn zero_point(row: i32, block: i32) -> f32 {
  if !HAS_ZEROS { return p.default_zero; }
  if FLOAT_ZEROS { return f32(load_zeros(row * p.blocks + block)); }
  let row_bytes = (p.blocks + PER_BYTE - 1) / PER_BYTE;
  return code_in(u32(load_zeros(row * row_bytes + block / PER_BYTE)), block);
}

fn scale_of(row: i32, block: i32) -> f32 { return load_scales(row * p.blocks + block); }
