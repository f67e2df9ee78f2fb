// The instructions of ptx.cuh, with the layouts that the PTX ISA gives for them.
//
// A warp runs until it waits for its block, so what its lanes exchange can be static.
#pragma once

template <class Element>
float shim_element(unsigned bits, int index) {
  return shim_widen(__builtin_bit_cast(Element, (unsigned short)(bits >> 16 * (index & 1))));
}

template <bool TRANSPOSED>
void ldmatrix(unsigned (&r)[4], const void* row) {
  static const unsigned short* rows[32];
  const int lane = threadIdx.x % 32, group = lane >> 2, first = lane % 4 * 2;
  if ((unsigned long long)row % 16) shim_fail("misaligned address");
  rows[lane] = static_cast<const unsigned short*>(row);
  shim_warp_barrier();
  for (int matrix = 0; matrix < 4; ++matrix) {
    const unsigned short* const* m = rows + 8 * matrix;
    r[matrix] = TRANSPOSED ? m[first][group] | unsigned(m[first + 1][group]) << 16
                           : m[group][first] | unsigned(m[group][first + 1]) << 16;
  }
  shim_warp_barrier();
}

template <class Element, int DEPTH>
void shim_mma(float (&c)[4], const unsigned* a, const unsigned* b) {
  static float left[16][DEPTH], right[DEPTH][8];
  const int group = threadIdx.x % 32 >> 2, in_group = threadIdx.x % 4;
  for (int i = 0; i < DEPTH / 2; ++i) {
    const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
    left[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = shim_element<Element>(a[i / 2], i);
  }
  for (int i = 0; i < DEPTH / 4; ++i)
    right[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = shim_element<Element>(b[i / 2], i);
  shim_warp_barrier();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < DEPTH; ++k)
      c[i] += left[i < 2 ? group : group + 8][k] * right[k][in_group * 2 + (i & 1)];
  shim_warp_barrier();
}

template <class Element>
void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  const unsigned a[] = {a0, a1};
  shim_mma<Element, 8>(c, a, &b);
}

template <class Element>
void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned b[] = {b0, b1};
  shim_mma<Element, 16>(c, a, b);
}
