// The 16-bit floats, which are computed as float32. WGSL's own conversions may round either way,
// and promise nothing for a value that is too large.

fn float16_value(word: u32) -> f32 {
  let size = word & 0x7fffu;
  let normal = select((size << 13u) + (112u << 23u), (size << 13u) | INFINITE, size >= 0x7c00u);
  let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
  return from_bits(wide | ((word & 0x8000u) << 16u));
}

fn float16_bits(x: f32) -> u32 {
  let size = magnitude(x);
  var word = min((size - (112u << 23u) + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  if is_below(x, 0x1p-14f) { word = u32(round(abs(x) * 0x1p24f)); }
  return select(word, 0x7e00u, is_nan(x)) | ((bits(x) & SIGN) >> 16u);
}

fn bfloat16_value(word: u32) -> f32 { return from_bits(word << 16u); }

fn bfloat16_bits(x: f32) -> u32 {
  return select((bits(x) + 0x7fffu + ((bits(x) >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn as_float16(x: f32) -> f32 { return float16_value(float16_bits(x)); }
fn as_bfloat16(x: f32) -> f32 { return bfloat16_value(bfloat16_bits(x)); }
