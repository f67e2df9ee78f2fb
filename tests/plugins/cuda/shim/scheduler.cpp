// Runs a kernel's threads as fibers. Blocks run one after another, and within a block each warp
// runs as far as it can before the next starts, so that a missing barrier gives a wrong answer.
// In a cooperative launch each block runs as far as the next barrier of the whole grid.
#undef _FORTIFY_SOURCE  // It forbids jumping between stacks.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Coordinate {
  unsigned x;
};
using Kernel = void (*)(const void*);

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, MAX_FIBERS = 4096, STACK_BYTES = 64 * 1024;
constexpr unsigned COPY_BYTES = 16, MAX_COPIES = 16;
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, AT_GRID_BARRIER, DONE };

struct Copy {
  void* target;
  const void* source;
  int size;
};

struct Fiber {
  jmp_buf resume;
  void* stack;
  bool exists;
  State state;
  unsigned long long mailbox;
  unsigned pending;
  Copy copies[MAX_COPIES];
} all_fibers[MAX_FIBERS];

// Those of the block that is running.
Fiber* fibers;
jmp_buf scheduler;
Kernel kernel;
const void* arguments;
const char* fault;
bool is_cooperative;

}  // namespace

extern "C" {

Coordinate threadIdx, blockIdx, blockDim, gridDim;

static void suspend(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) {
    fibers[threadIdx.x].pending = 0;
    kernel(arguments);
    if (fibers[threadIdx.x].pending) fault = "a thread ends with a copy under way";
    suspend(DONE);
  }
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[thread];
  if (fiber.exists) _longjmp(fiber.resume, 1);
  if (!fiber.stack) fiber.stack = malloc(STACK_BYTES);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  fiber.exists = true;
  setcontext(&context);
}

void shim_fail(const char* reason) { fault = reason; }
void __syncthreads() { suspend(AT_BLOCK_BARRIER); }
void shim_warp_barrier() { suspend(AT_WARP_BARRIER); }

void grid_barrier(unsigned* arrivals, unsigned count) {
  if (!is_cooperative) fault = "a barrier of the grid needs a cooperative launch";
  if (!threadIdx.x && (*arrivals)++ / gridDim.x != count - 1) fault = "the grid's count is wrong";
  suspend(AT_GRID_BARRIER);
}

unsigned long long shim_exchange(unsigned long long bits, int distance) {
  fibers[threadIdx.x].mailbox = bits;
  shim_warp_barrier();
  bits = fibers[threadIdx.x ^ distance].mailbox;
  shim_warp_barrier();
  return bits;
}

// The target turns to NaN at once, and gets its data only when the thread waits.
void cp_async(void* target, const void* source, int size) {
  Fiber& fiber = fibers[threadIdx.x];
  if (((size_t)target | (size_t)source) % COPY_BYTES) return shim_fail("misaligned address");
  if (fiber.pending == MAX_COPIES) return shim_fail("too many copies are under way");
  memset(target, 0xff, COPY_BYTES);
  fiber.copies[fiber.pending++] = {target, source, size};
}

void cp_async_wait_all() {
  for (Fiber& fiber = fibers[threadIdx.x]; fiber.pending;) {
    const Copy copy = fiber.copies[--fiber.pending];
    memcpy(memset(copy.target, 0, COPY_BYTES), copy.source, copy.size);
  }
}

// Called by code built with -fsanitize=alignment. On a GPU this is cudaErrorMisalignedAddress.
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault = "misaligned address"; }

static State run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < WARP; ++lane) resume(first + lane);
    const State state = fibers[first].state;
    for (unsigned lane = 0; lane < WARP; ++lane)
      if (fibers[first + lane].state != state) fault = "a warp's threads wait at different barriers";
    if (fault || state != AT_WARP_BARRIER) return state;
  }
}

static State run_block(unsigned block) {
  blockIdx.x = block;
  fibers = all_fibers + (is_cooperative ? block * blockDim.x : 0);
  for (;;) {
    const State state = run_warp(0);
    for (unsigned first = WARP; first < blockDim.x && !fault; first += WARP)
      if (run_warp(first) != state && !fault) fault = "only some warps reach a barrier";
    if (fault || state != AT_BLOCK_BARRIER) return state;
  }
}

// Returns null, or what went wrong.
const char* shim_launch(Kernel entry, const void* given, unsigned blocks, unsigned threads,
                        bool cooperative) {
  if (threads % WARP || threads > MAX_THREADS) return "a block is not up to 32 whole warps";
  if (cooperative && blocks * threads > MAX_FIBERS) return "a cooperative launch is too large";
  kernel = entry, arguments = given, fault = nullptr, is_cooperative = cooperative;
  gridDim.x = blocks, blockDim.x = threads;
  for (State state = READY; state != DONE && !fault;) {
    state = run_block(0);
    for (unsigned block = 1; block < blocks && !fault; ++block)
      if (run_block(block) != state && !fault) fault = "only some blocks reach a barrier";
  }
  if (fault)
    for (Fiber& fiber : all_fibers) fiber.exists = false;
  return fault;
}
}
