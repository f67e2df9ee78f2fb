// The two bfloat16 intrinsics that the kernels use. NVRTC checks them against the real ones.
#pragma once

struct __nv_bfloat16 {
  unsigned short bits;
};

inline float __bfloat162float(__nv_bfloat16 x) { return __builtin_bit_cast(float, unsigned(x.bits) << 16); }
inline float shim_widen(__nv_bfloat16 x) { return __bfloat162float(x); }
inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
