// What CUDA builds in, for a host compiler. It includes nothing, as NVRTC has nothing to include.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so one copy serves them all.
#define __shared__ static

struct Coordinate {
  unsigned x;
};
extern "C" {
extern Coordinate threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void shim_warp_barrier();
unsigned long long shim_exchange(unsigned long long bits, int distance);
void shim_fail(const char* reason);
void grid_barrier(unsigned* arrivals, unsigned count);
void cp_async(void* target, const void* source, int size);
void cp_async_wait_all();
}

#include "ptx_shim.h"

inline void __syncwarp() { shim_warp_barrier(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles no other sizes");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shim_exchange(bits, distance);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline void atomicMax(int* address, int value) { *address = *address > value ? *address : value; }
inline float __expf(float x) { return __builtin_expf(x); }
inline float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

#define UNARY(name)                                             \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                        \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cos) UNARY(cosh)
UNARY(sin) UNARY(sinh) UNARY(tan) UNARY(tanh) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(sqrt) UNARY(erf) UNARY(erfc) UNARY(ceil) UNARY(floor) UNARY(rint) UNARY(fabs)
BINARY(pow) BINARY(fmod) BINARY(copysign)
#undef UNARY
#undef BINARY
