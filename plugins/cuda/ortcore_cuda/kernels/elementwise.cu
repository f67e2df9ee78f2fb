// A chain of elementwise operators in one launch. The host generates LOADS, which reads input i
// into the pack `in<i>`, and FORMULA, which computes `result` from one lane of those packs.
// An item is WIDTH neighbours along the innermost axis.

struct Args {
  Out* out;
  const void* inputs[INPUTS];
  int* fault;
  i64 scalars[SCALARS];
  i64 items;
  i64 rank;
  i64 sizes[MAX_RANK];
  i64 out_strides[MAX_RANK];
  i64 strides[STRIDES];
};

template <class T>
DEVICE Pack<T, WIDTH> read(const Args& a, int input, i64 offset) {
  const T* address = static_cast<const T*>(a.inputs[input]) + offset;
  if (WIDTH == 1 || a.strides[input * MAX_RANK] != 0) return load<WIDTH>(address);
  Pack<T, WIDTH> repeated;
#pragma unroll
  for (int lane = 0; lane < WIDTH; ++lane) repeated.at[lane] = *address;
  return repeated;
}

template <class T>
DEVICE T from_bits(i64 bits) { return static_cast<T>(bits); }
template <>
DEVICE float from_bits<float>(i64 bits) { return __int_as_float(static_cast<int>(bits)); }
template <>
DEVICE double from_bits<double>(i64 bits) { return __longlong_as_double(bits); }

template <class T>
DEVICE bool is_minus_one(T x) { return T(-1) < T(0) && x == T(-1); }

template <class T>
DEVICE T checked_divisor(T y, int* fault) {
  if (y == 0) *fault = 1;
  return y;
}

// The words of the kit's formulas that are not plain functions.
#define pick(condition, x, y) ((condition) ? (x) : (y))
#define maximum(x, y) Max()(x, y)
#define minimum(x, y) Min()(x, y)
#define nonzero(y) checked_divisor(y, a.fault)
#define position() (item * WIDTH + lane)
#define wide_pow(x, y) pow(double(x), double(y))

// Integer division. Dividing the least value by -1 wraps round.
template <class T>
DEVICE T quotient(T x, T y) {
  return y == 0 ? T(0) : is_minus_one(y) ? T(0ull - u64(x)) : T(x / y);
}

template <class T>
DEVICE T leftover(T x, T y) {
  return y == 0 || is_minus_one(y) ? T(0) : T(x % y);
}

template <class T>
DEVICE T with_sign_of_divisor(T rest, T y) {
  return rest != 0 && (rest < 0) != (y < 0) ? T(rest + y) : rest;
}

template <class T>
DEVICE T sigmoid(T x) {
  const T small = exp(-fabs(x));
  return (x < 0 ? small : T(1)) / (T(1) + small);
}

template <class T>
DEVICE T softplus(T x) { return Max()(x, T(0)) + log1p(exp(-fabs(x))); }

// On a tie Max and Min give their second operand, so a zero within the bounds keeps its sign.
template <class T>
DEVICE T clamp(T x, T low, T high) { return Min()(high, Max()(low, x)); }

KERNEL(elementwise, 1024) {
  FOR_EACH_ITEM(item, a.items) {
    i64 rest = item, target = 0, offsets[INPUTS] = {};
    for (int axis = 0; axis < a.rank; ++axis) {
      const i64 digit = axis == a.rank - 1 ? rest : take_digit(rest, a.sizes[axis]);
      target += digit * a.out_strides[axis];
#pragma unroll
      for (int i = 0; i < INPUTS; ++i) offsets[i] += digit * a.strides[i * MAX_RANK + axis];
    }
    LOADS
    Pack<Out, WIDTH> out;
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) {
      FORMULA
      out.at[lane] = narrow<Out>(result);
    }
    store(a.out + target, out);
  }
}
