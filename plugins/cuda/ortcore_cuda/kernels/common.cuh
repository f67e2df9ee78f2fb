// Shared by every kernel. NVRTC has no standard library, so none is used.
//
// A kernel has the name of its file and takes one `Args`: by value, or with ARGS_IN_MEMORY by its
// address, so that the launch of a captured graph can have other arguments each time. Every field
// of `Args` is eight bytes wide, and the host fills the fields by name. A pointer to const is read
// and any other pointer is written: the arena is planned from that. Launches are one-dimensional,
// in whole warps, and every kernel loops, so that any size suits any grid.

#define DEVICE __device__ __forceinline__
// The name, the most threads in a block, and perhaps the blocks that a processor should hold.
#ifdef ARGS_IN_MEMORY
#define KERNEL(name, ...)                                                                   \
  DEVICE void body(const Args& a);                                                          \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Args* __restrict__ a) { \
    body(*a);                                                                               \
  }                                                                                         \
  DEVICE void body(const Args& a)
#else
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Args a)
#endif
#define FOR_EACH_ITEM(item, count)                                         \
  for (i64 item = (i64)blockIdx.x * blockDim.x + threadIdx.x; item < (count); \
       item += (i64)gridDim.x * blockDim.x)
#define FOR_EACH_BLOCK(block, count) for (i64 block = blockIdx.x; block < (count); block += gridDim.x)

using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;

// How a stored type is computed with. The 16-bit floats are computed as float.
template <class T>
struct Number {
  using Wide = T;
  static DEVICE T widen(T x) { return x; }
  template <class From>
  static DEVICE T narrow(From x) { return static_cast<T>(x); }
};

#if WITH_HALF
#include <cuda_fp16.h>
template <>
struct Number<__half> {
  using Wide = float;
  static DEVICE float widen(__half x) { return __half2float(x); }
  static DEVICE __half narrow(double x) { return __double2half(x); }
  template <class From>
  static DEVICE __half narrow(From x) { return __float2half_rn(static_cast<float>(x)); }
};
#endif

#if WITH_BFLOAT16
#include <cuda_bf16.h>
template <>
struct Number<__nv_bfloat16> {
  using Wide = float;
  static DEVICE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
  template <class From>
  static DEVICE __nv_bfloat16 narrow(From x) { return __float2bfloat16_rn(static_cast<float>(x)); }
};
#endif

template <class T>
using Wide = typename Number<T>::Wide;
template <class T>
DEVICE Wide<T> widen(T x) { return Number<T>::widen(x); }
template <class T, class From>
DEVICE T narrow(From x) { return Number<T>::narrow(x); }
// The value that would be read back after storing `x` as a T.
template <class T, class From>
DEVICE Wide<T> rounded(From x) { return widen(narrow<T>(x)); }

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float not_a_number() { return __int_as_float(0x7fc00000); }

// N neighbouring elements, moved by one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};
template <int N, class T>
DEVICE Pack<T, N> load(const T* address) { return *reinterpret_cast<const Pack<T, N>*>(address); }
template <int N, class T>
DEVICE void store(T* address, Pack<T, N> pack) { *reinterpret_cast<Pack<T, N>*>(address) = pack; }

template <class T, int N>
DEVICE Pack<T, N> add(Pack<T, N> x, Pack<T, N> y) {
#pragma unroll
  for (int i = 0; i < N; ++i) x.at[i] = narrow<T>(widen(x.at[i]) + widen(y.at[i]));
  return x;
}

#if WITH_HALF && WIDTH > 1
DEVICE Pack<__half, WIDTH> add(Pack<__half, WIDTH> x, Pack<__half, WIDTH> y) {
#pragma unroll
  for (int i = 0; i < WIDTH; i += 2) {
    const __half2 sum =
        __hadd2(__halves2half2(x.at[i], x.at[i + 1]), __halves2half2(y.at[i], y.at[i + 1]));
    x.at[i] = __low2half(sum);
    x.at[i + 1] = __high2half(sum);
  }
  return x;
}
#endif

// Returns `item % size` and leaves the quotient. 64-bit division is many times slower than 32-bit.
DEVICE i64 take_digit(i64& item, i64 size) {
  const i64 rest = (item | size) >> 32 ? item / size : (i64)((unsigned)item / (unsigned)size);
  const i64 digit = item - rest * size;
  item = rest;
  return digit;
}

// Where the item'th element of a strided tensor is. Axes are listed innermost first.
DEVICE i64 offset_of(i64 item, i64 rank, const i64* sizes, const i64* strides) {
  i64 offset = 0;
  for (int axis = 0; axis < rank - 1; ++axis) offset += take_digit(item, sizes[axis]) * strides[axis];
  return offset + item * strides[rank - 1];
}

// Max and Min pass a NaN on, as NumPy's do.
struct Sum {
  template <class T>
  DEVICE T operator()(T x, T y) const { return x + y; }
};
struct Product {
  template <class T>
  DEVICE T operator()(T x, T y) const { return x * y; }
};
struct Max {
  template <class T>
  DEVICE T operator()(T x, T y) const { return x > y || x != x ? x : y; }
};
struct Min {
  template <class T>
  DEVICE T operator()(T x, T y) const { return x < y || x != x ? x : y; }
};

// Every thread of the warp, or of the block, must call these, and each gets the result.
template <class T, class Combine>
DEVICE T across_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

template <class T, class Combine>
DEVICE T across_block(T value, Combine combine) {
  __shared__ T partial[WARP];
  value = across_warp(value, combine);
  if (blockDim.x == WARP) return value;
  if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
  __syncthreads();
  value = partial[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) value = combine(value, partial[warp]);
  __syncthreads();  // The next call writes `partial` again.
  return value;
}

template <class T>
DEVICE T gelu_erf(T x) { return T(0.5) * x * erfc(x * T(-0.70710678118654752440)); }

// x (1 + tanh u) / 2 is x / (1 + exp(-2u)), which does not cancel for negative x.
template <class T>
DEVICE T gelu_tanh(T x) {
  return x / (T(1) + exp(T(-1.59576912160573071176) * (x + T(0.044715) * x * x * x)));
}
