// Every step of an RNN, a GRU or an LSTM, which have 1, 3 and 4 GATES, in one cooperative launch.
//
// A warp takes a hidden unit of one direction for TILE sequences. It multiplies the unit's rows of R
// by the hidden states, and then a lane for each sequence updates the cell. The whole grid waits
// between steps. `projected` has X W' with W's bias, as [.., .., direction, gate, unit]. States are
// [direction, sequence, unit], and `shared_h` has two, which the steps write in turn.

struct Args {
  T* y;
  T* last_h;
  T* last_c;
  T* shared_h;
  T* reset_h;
  unsigned* arrivals;
  const T* projected;
  const T* r;
  const T* r_bias;
  const T* peepholes;
  const T* initial_h;
  const T* initial_c;
  const int* lengths;
  int* fault;
  i64 projected_strides[2];
  i64 y_strides[3];
  i64 bias_pitch;
  i64 steps;
  i64 directions;
  i64 batch;
  i64 hidden;
  i64 is_reversed;
  i64 is_coupled;
  i64 activations[6];
  double alphas[6];
  double betas[6];
  double clip;
};

#ifdef __CUDACC_RTC__
// Waits for every thread of a cooperative launch. `arrivals` starts at 0, and `count` is the number
// of this wait, from 1.
DEVICE void grid_barrier(unsigned* arrivals, unsigned count) {
  __syncthreads();
  if (gridDim.x == 1) return;
  if (threadIdx.x == 0) {
    __threadfence();
    atomicAdd(arrivals, 1);
    while (int(*static_cast<volatile unsigned*>(arrivals) - count * gridDim.x) < 0) {}
    __threadfence();
  }
  __syncthreads();
}
#endif

// A GRU without linear_before_reset multiplies R by a state that its gates have scaled, so a step
// has two passes. The first leaves the update gate in `last_c`.
constexpr bool TWO_PASSES = GATES == 3 && !LINEAR_BEFORE_RESET;

// The cases are in the order of the kit's RECURRENT_ACTIVATIONS.
DEVICE T activate(const Args& a, int direction, int which, T x) {
  const int at = 3 * direction + which;
  const T alpha = a.alphas[at], beta = a.betas[at];
  switch (a.activations[at]) {
    case 0: return Max()(x, T(0));
    case 1: return tanh(x);
    case 2: return T(1) / (T(1) + exp(-x));
    case 3: return alpha * x + beta;
    case 4: return x >= 0 ? x : alpha * x;
    case 5: return x >= alpha ? x : T(0);
    case 6: return alpha * tanh(beta * x);
    case 7: return Min()(Max()(alpha * x + beta, T(0)), T(1));
    case 8: return x >= 0 ? x : alpha * expm1(x);
    case 9: return x / (T(1) + fabs(x));
    default: return Max()(x, T(0)) + log1p(exp(-fabs(x)));
  }
}

// A unit of one sequence at one step. Every lane of a warp has one, whether or not it `exists`.
struct Unit {
  bool exists;
  int direction, index;
  i64 first_sequence, sequence, time, state;

  DEVICE Unit(const Args& a, i64 task, i64 step) {
    index = take_digit(task, a.hidden);
    direction = take_digit(task, a.directions);
    first_sequence = task * TILE;
    sequence = first_sequence + threadIdx.x % WARP;
    exists = threadIdx.x % WARP < TILE && sequence < a.batch;
    time = direction || a.is_reversed ? a.steps - 1 - step : step;
    state = (direction * a.batch + sequence) * a.hidden + index;
  }

  DEVICE T input(const Args& a, int gate) const {
    const i64 token = time * a.projected_strides[0] + sequence * a.projected_strides[1];
    return a.projected[token + (direction * GATES + gate) * a.hidden + index];
  }

  DEVICE T gated(const Args& a, int which, T x) const {
    return activate(a, direction, which, Min()(Max()(x, T(-a.clip)), T(a.clip)));
  }

  // R h with R's bias, for COUNT gates from FIRST on. A null `h` is zeros.
  template <int FIRST, int COUNT>
  DEVICE void recall(const Args& a, const T* h, T (&recalled)[GATES]) const {
    const int hidden = a.hidden, lane = threadIdx.x % WARP;
    const T* r = a.r + (i64(direction * GATES + FIRST) * hidden + index) * hidden;
    T sums[COUNT][TILE] = {};
    for (int at = lane * WIDTH; at < hidden; at += WARP * WIDTH) {
      Pack<T, WIDTH> weights[COUNT];
#pragma unroll
      for (int g = 0; g < COUNT; ++g) weights[g] = load<WIDTH>(r + i64(g) * hidden * hidden + at);
#pragma unroll
      for (int s = 0; s < TILE; ++s) {
        const i64 row = direction * a.batch + Min()(first_sequence + s, a.batch - 1);
        const auto states = h ? load<WIDTH>(h + row * hidden + at) : Pack<T, WIDTH>{};
#pragma unroll
        for (int g = 0; g < COUNT; ++g)
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) sums[g][s] += weights[g].at[i] * states.at[i];
      }
    }
#pragma unroll
    for (int g = 0; g < COUNT; ++g) {
      const i64 bias = direction * a.bias_pitch + (FIRST + g) * hidden + index;
      T own = 0;
#pragma unroll
      for (int s = 0; s < TILE; ++s) {
        const T sum = across_warp(sums[g][s], Sum());
        own = lane == s ? sum : own;
      }
      recalled[FIRST + g] = a.r_bias ? own + a.r_bias[bias] : own;
    }
  }
};

// The next hidden state. An LSTM's `c` becomes its next cell.
DEVICE T advance(const Args& a, Unit unit, const T (&recalled)[GATES], T h, T& c) {
  const auto sum = [&](int gate) { return unit.input(a, gate) + recalled[gate]; };
#if GATES == 1
  return unit.gated(a, 0, sum(0));
#elif GATES == 3
  const T update = TWO_PASSES ? a.last_c[unit.state] : unit.gated(a, 0, sum(0));
  const T reset = TWO_PASSES ? T(1) : unit.gated(a, 0, sum(1));
  return (1 - update) * unit.gated(a, 1, unit.input(a, 2) + reset * recalled[2]) + update * h;
#else
  // The gates are stored in the order input, output, forget, cell.
  const auto gate = [&](int which) {
    const i64 at = (unit.direction * 3 + which) * a.hidden + unit.index;
    return unit.gated(a, 0, a.peepholes ? sum(which) + a.peepholes[at] * c : sum(which));
  };
  const T admit = gate(0), keep = a.is_coupled ? 1 - admit : gate(2);
  c = keep * c + admit * unit.gated(a, 1, sum(3));
  return gate(1) * activate(a, unit.direction, 2, c);
#endif
}

// Past its length a sequence rests, and gives zeros. An empty one's last state is zeros too.
DEVICE void finish(const Args& a, Unit unit, i64 step, const T (&recalled)[GATES], T h, T* next_h) {
  const i64 length = a.lengths ? a.lengths[unit.sequence] : a.steps;
  if (length < 0 || length > a.steps) *a.fault = 1;
  const T* cells = GATES != 4 ? nullptr : step ? a.last_c : a.initial_c;
  T c = cells ? cells[unit.state] : T(0);
  const bool is_active = unit.time < length;
  if (is_active) h = advance(a, unit, recalled, h, c);
  next_h[unit.state] = h;
  a.last_h[unit.state] = length ? h : T(0);
  if (GATES == 4) a.last_c[unit.state] = length ? c : T(0);
  const i64* strides = a.y_strides;
  const i64 row = unit.time * strides[0] + unit.direction * strides[1] + unit.sequence * strides[2];
  a.y[row + unit.index] = is_active ? h : T(0);
}

#define FOR_EACH_TASK(task)                                                           \
  for (i64 task = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / WARP; task < tasks; \
       task += gridDim.x * (blockDim.x / WARP))

KERNEL(recur, 512) {
  const i64 tasks = (a.batch + TILE - 1) / TILE * a.directions * a.hidden;
  const i64 states = a.directions * a.batch * a.hidden;
  unsigned waits = 0;
  for (i64 step = 0; step < a.steps; ++step) {
    const T* h = step ? a.shared_h + (step - 1) % 2 * states : a.initial_h;
    T recalled[GATES] = {};
#if GATES == 3 && !LINEAR_BEFORE_RESET
    FOR_EACH_TASK(task) {
      const Unit unit(a, task, step);
      unit.recall<0, 2>(a, h, recalled);
      if (!unit.exists) continue;
      a.last_c[unit.state] = unit.gated(a, 0, unit.input(a, 0) + recalled[0]);
      const T reset = unit.gated(a, 0, unit.input(a, 1) + recalled[1]);
      a.reset_h[unit.state] = reset * (h ? h[unit.state] : T(0));
    }
    grid_barrier(a.arrivals, ++waits);
#endif
    FOR_EACH_TASK(task) {
      const Unit unit(a, task, step);
      constexpr int FIRST = TWO_PASSES ? 2 : 0;
      unit.recall<FIRST, GATES - FIRST>(a, TWO_PASSES ? a.reset_h : h, recalled);
      if (unit.exists)
        finish(a, unit, step, recalled, h ? h[unit.state] : T(0), a.shared_h + step % 2 * states);
    }
    grid_barrier(a.arrivals, ++waits);
  }
}
