// Runs a kernel's threads as fibers. Blocks run one after another, and within a block each warp
// runs as far as it can before the next starts, so that a missing barrier gives a wrong answer.
#undef _FORTIFY_SOURCE  // It forbids jumping between stacks.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

struct Coordinate {
  unsigned x;
};
using Kernel = void (*)(const void*);

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 * 1024;
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Fiber {
  jmp_buf resume;
  bool exists;
  State state;
  unsigned long long mailbox;
} fibers[MAX_THREADS];

jmp_buf scheduler;
Kernel kernel;
const void* arguments;
const char* fault;

}  // namespace

extern "C" {

Coordinate threadIdx, blockIdx, blockDim, gridDim;

static void suspend(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) {
    kernel(arguments);
    suspend(DONE);
  }
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].exists) _longjmp(fibers[thread].resume, 1);
  static void* stacks[MAX_THREADS];
  if (!stacks[thread]) stacks[thread] = malloc(STACK_BYTES);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  fibers[thread].exists = true;
  setcontext(&context);
}

void __syncthreads() { suspend(AT_BLOCK_BARRIER); }
void shim_warp_barrier() { suspend(AT_WARP_BARRIER); }

unsigned long long shim_exchange(unsigned long long bits, int distance) {
  fibers[threadIdx.x].mailbox = bits;
  shim_warp_barrier();
  bits = fibers[threadIdx.x ^ distance].mailbox;
  shim_warp_barrier();
  return bits;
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

static void run_block() {
  for (State state = READY; state != DONE && !fault;) {
    state = run_warp(0);
    for (unsigned first = WARP; first < blockDim.x && !fault; first += WARP)
      if (run_warp(first) != state && !fault) fault = "only some warps reach a barrier";
  }
}

// Returns null, or what went wrong.
const char* shim_launch(Kernel entry, const void* given, unsigned blocks, unsigned threads) {
  if (threads % WARP || threads > MAX_THREADS) return "a block is not up to 32 whole warps";
  kernel = entry, arguments = given, fault = nullptr;
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks && !fault; ++blockIdx.x) run_block();
  if (fault)
    for (Fiber& fiber : fibers) fiber.exists = false;
  return fault;
}
}
