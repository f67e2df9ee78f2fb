// Makes the right operand of matrices.wgsl block-quantized weights, which are never stored as
// floats. `codes` is read as words. Each holds STEP codes of one block.

const STEP = 32 / BITS;

var<private> weight_rows: vec4<i32>;

fn choose(batch: i32, rows: vec4<i32>, columns: vec4<i32>) {
  left_lines = rows * p.left_strides.z;
  weight_rows = columns;
}

// What the four chosen columns have at a depth.
struct Words {
  codes: vec4<u32>,
  zeros: vec4<f32>,
  scales: vec4<f32>,
}

fn words_at(k: i32) -> Words {
  let rows = weight_rows;
  let at = rows * (p.blocks * BLOCK_SIZE / STEP) + k / STEP;
  let block = k / BLOCK_SIZE;
  return Words(
    vec4(load_codes(at.x), load_codes(at.y), load_codes(at.z), load_codes(at.w)),
    vec4(
      zero_point(rows.x, block),
      zero_point(rows.y, block),
      zero_point(rows.z, block),
      zero_point(rows.w, block),
    ),
    vec4(
      scale_of(rows.x, block),
      scale_of(rows.y, block),
      scale_of(rows.z, block),
      scale_of(rows.w, block),
    ),
  );
}

fn centred(words: Words, place: i32) -> vec4<f32> {
  return vec4<f32>((words.codes >> vec4(u32(place * BITS))) & vec4(CODE_MASK)) - words.zeros;
}

fn right_at(k: i32) -> vec4<f32> {
  let words = words_at(k);
  return centred(words, k % STEP) * words.scales;
}

fn products_at(k: i32) -> vec4<f32> {
  let words = words_at(k);
  var sums = vec4<f32>();
  for (var place = 0; place < STEP; place++) {
    let x = left_at(min(k + place, p.depth - 1)).x;
    sums += select(0.0, x, k + place < p.depth) * centred(words, place);
  }
  return sums * words.scales;
}
