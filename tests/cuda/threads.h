// Runs a kernel's blocks one at a time, with a fiber for each CUDA thread. A part of driver.cpp.
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <vector>

const unsigned WARP = 32, MOST_THREADS = 1024;
const size_t STACK = 1 << 21, GUARD = 4096, SECTOR = 32;

struct Index { unsigned x; };
enum State { READY, AT_SHUFFLE, AT_BARRIER, FINISHED };
// Where a fiber has stopped, as __builtin_setjmp stores it.
typedef void *Place[5];
struct Thread {
  Place place;
  State state;
  // What it gives to a shuffle, and from which lane it takes. Then what it has taken.
  uint64_t given, taken;
  unsigned partner;
  // How often it has reached each instruction that accesses memory.
  std::map<void *, int> visits;
};

extern "C" {
Index blockIdx, threadIdx, blockDim;
// For the tests: the bytes that kernels have asked of a card's memory, and those of the sectors
// that each access of a warp has touched. The two are equal where accesses are coalesced.
int64_t bytes_wanted, bytes_touched;
}

static bool is_on_a_card(void *address);
struct Span { uintptr_t start, end; };
// By an instruction and the number of a visit to it, the bytes that this warp has asked for there.
static std::map<std::pair<void *, int>, std::vector<Span>> accesses;

static Place scheduler;
static Thread threads[MOST_THREADS];
static void (*running)(void *);
static void *running_parameter;

// swapcontext would do, but it makes a system call at every switch.
#define SWITCHES_STACKS __attribute__((noinline, no_sanitize("address", "undefined")))
SWITCHES_STACKS static void jump(Place to) { __builtin_longjmp(to, 1); }
SWITCHES_STACKS static void switch_fiber(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void wait_as(State state) {
  threads[threadIdx.x].state = state;
  switch_fiber(threads[threadIdx.x].place, scheduler);
}

// A fiber never ends. It serves the thread of its number in every block.
static void fiber() {
  for (;;) {
    wait_as(FINISHED);
    running(running_parameter);
  }
}

SWITCHES_STACKS static void start_fiber() {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *stack = (char *)mmap(0, STACK, PROT_READ | PROT_WRITE, flags, -1, 0);
  // Unoptimised, a long rule has a large frame. One that is too large must fault.
  mprotect(stack, GUARD, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// The bytes in all units of this size that the spans touch. They must be sorted.
static int64_t bytes_covered(const std::vector<Span> &spans, size_t unit) {
  uintptr_t covered = 0, reached = 0;
  for (Span span : spans) {
    uintptr_t start = std::max(span.start / unit * unit, reached);
    reached = std::max((span.end + unit - 1) / unit * unit, reached);
    covered += reached - start;
  }
  return covered;
}

static void count_accesses(Thread *warp) {
  if (accesses.empty()) return;
  for (auto &[visit, spans] : accesses) {
    std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.start < b.start; });
    int64_t wanted = bytes_covered(spans, 1);
    // A number that the whole warp shares, such as a word of its task, is no part of a tensor.
    if (wanted > sizeof(int64_t)) bytes_wanted += wanted, bytes_touched += bytes_covered(spans, SECTOR);
  }
  accesses.clear();
  for (unsigned lane = 0; lane < WARP; lane++) warp[lane].visits.clear();
}

// Until its threads reach a barrier or their end. All of them must go the same way.
static State run_warp(unsigned first) {
  Thread *warp = threads + first;
  for (;;) {
    for (threadIdx.x = first; threadIdx.x < first + WARP; threadIdx.x++)
      switch_fiber(scheduler, threads[threadIdx.x].place);
    if (!std::all_of(warp, warp + WARP, [=](Thread &x) { return x.state == warp->state; })) abort();
    count_accesses(warp);
    if (warp->state != AT_SHUFFLE) return warp->state;
    for (unsigned lane = 0; lane < WARP; lane++) warp[lane].taken = warp[warp[lane].partner].given;
  }
}

// Each warp runs as far ahead of the next as it may, which is the worst order for a missing barrier.
static void run_block() {
  for (State state = READY; state != FINISHED;) {
    state = run_warp(0);
    for (unsigned first = WARP; first < blockDim.x; first += WARP)
      if (run_warp(first) != state) abort();  // only some threads reached a barrier
  }
}

static void run_grid(void (*kernel)(void *), void *parameter, unsigned blocks, unsigned size) {
  running = kernel, running_parameter = parameter, blockDim.x = size;
  static unsigned fibers;
  for (; fibers < size; fibers++) threadIdx.x = fibers, start_fiber();
  // A GPU runs blocks in any order.
  for (blockIdx.x = blocks; blockIdx.x--;) run_block();
}

extern "C" {
void __syncthreads() { wait_as(AT_BARRIER); }

// Only kernels that were built with COUNT_ACCESSES call it.
void note_access(void *address, size_t size, void *instruction) {
  if (!is_on_a_card(address)) return;
  auto &spans = accesses[{instruction, threads[threadIdx.x].visits[instruction]++}];
  spans.reserve(WARP);
  spans.push_back({(uintptr_t)address, (uintptr_t)address + size});
}

uint64_t exchange_bits(uint64_t bits, unsigned distance) {
  Thread &thread = threads[threadIdx.x];
  thread.given = bits, thread.partner = (threadIdx.x ^ distance) % WARP;
  wait_as(AT_SHUFFLE);
  return thread.taken;
}
}
