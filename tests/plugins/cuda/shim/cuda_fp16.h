// The few half-precision intrinsics that the kernels use. NVRTC checks them against the real ones.
#pragma once

struct __half {
  _Float16 value;
};
struct alignas(4) __half2 {
  __half low, high;
};

inline float __half2float(__half x) { return x.value; }
inline float shim_widen(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {_Float16(x)}; }
inline __half __double2half(double x) { return {_Float16(x)}; }
inline __half2 __halves2half2(__half low, __half high) { return {low, high}; }
inline __half __low2half(__half2 x) { return x.low; }
inline __half __high2half(__half2 x) { return x.high; }
inline __half2 __hadd2(__half2 x, __half2 y) {
  return {__float2half_rn(__half2float(x.low) + __half2float(y.low)),
          __float2half_rn(__half2float(x.high) + __half2float(y.high))};
}
