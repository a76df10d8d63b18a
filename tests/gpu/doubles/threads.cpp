// Blocks, threads, barriers and shuffles on one host thread, with every memory access checked.
//
// A CUDA thread keeps a stack of its own only while it waits. The kernels are compiled with
// -fsanitize=kernel-address, which makes each load and store call a hook at the end of this file.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>
#include <vector>

#include "device.h"

constexpr size_t SHARED_BYTES = 256 << 10, STACK_BYTES = 64 << 10;

Index threadIdx, blockIdx, blockDim, gridDim;
float4 shared[SHARED_BYTES / sizeof(float4)];

namespace {

enum State { FRESH, READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
  jmp_buf context;
};

struct Thread {
  State state;
  Fiber* fiber;
  uint64_t offered, given;
  int gap;
  // If this is set, the warp waits for it and not for a shuffle.
  void (*work)(void** all);
} threads[1024];

// Who has touched a word of shared memory since the last barrier. MANY is several threads.
constexpr unsigned short NOBODY = 0xffff, MANY = 0xfffe;
struct Touch {
  uint64_t epoch;
  unsigned short writer, reader;
} touches[SHARED_BYTES / 4];

jmp_buf scheduler;
std::vector<Fiber*> spare;
const std::function<void()>* body;
const char* kernel;
size_t shared_bytes;
uint64_t epoch;

void fiber_main() {
  for (Fiber* self = threads[threadIdx.x].fiber;;) {
    (*body)();
    threads[threadIdx.x].state = DONE;
    spare.push_back(self);
    if (!_setjmp(self->context)) _longjmp(scheduler, 1);
  }
}

// Runs a thread until it waits or ends.
__attribute__((noinline)) void resume(unsigned index) {
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  Thread& thread = threads[threadIdx.x];
  if (thread.state == FRESH && spare.empty()) {
    static ucontext_t first;
    getcontext(&first);
    first.uc_stack.ss_size = STACK_BYTES;
    first.uc_stack.ss_sp =
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    makecontext(&first, fiber_main, 0);
    thread.fiber = new Fiber;
    setcontext(&first);
  }
  if (thread.state == FRESH) thread.fiber = spare.back(), spare.pop_back();
  _longjmp(thread.fiber->context, 1);
}

__attribute__((noinline)) void pause(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].fiber->context)) _longjmp(scheduler, 1);
}

// Runs a warp until it ends or has to wait for other warps.
void run_warp(unsigned first) {
  Thread* lanes = threads + first;
  for (;;) {
    int shuffling = 0;
    for (unsigned lane = 0; lane < 32; lane++) {
      if (lanes[lane].state <= READY) resume(first + lane);
      shuffling += lanes[lane].state == AT_SHUFFLE;
    }
    if (!shuffling) return;
    void* all[32];
    for (unsigned lane = 0; lane < 32; lane++) {
      REQUIRE(shuffling == 32 && lanes[lane].gap == lanes[0].gap && lanes[lane].work == lanes[0].work,
              "%s: lanes missed a shuffle", kernel);
      all[lane] = (void*)lanes[lane].offered;
      lanes[lane].given = lanes[lane ^ lanes[0].gap].offered;
      lanes[lane].state = READY;
    }
    if (lanes[0].work) lanes[0].work(all);
  }
}

void run_block() {
  memset(shared, 0xff, shared_bytes);
  for (unsigned i = 0; i < blockDim.x; i++) threads[i].state = FRESH;
  for (;;) {
    epoch++;
    for (unsigned first = 0; first < blockDim.x; first += 32) run_warp(first);
    State all = threads[0].state;
    for (unsigned i = 0; i < blockDim.x; i++) {
      REQUIRE(threads[i].state == all, "%s: threads missed a barrier", kernel);
      threads[i].state = READY;
    }
    if (all == DONE) return;
  }
}

template <size_t BYTES, bool STORE>
inline void access(uintptr_t at) {
  if (size_t offset = at - (uintptr_t)shared; offset < SHARED_BYTES) {
    REQUIRE(offset + BYTES <= shared_bytes, "%s: byte %zu of %zu of shared memory", kernel, offset,
            shared_bytes);
    for (size_t word = offset / 4; word < (offset + BYTES + 3) / 4; word++) {
      Touch& touch = touches[word];
      unsigned short self = threadIdx.x;
      if (touch.epoch != epoch) touch = {epoch, NOBODY, NOBODY};
      auto other = [&](unsigned short who) { return who != NOBODY && who != self; };
      REQUIRE(!other(touch.writer) && !(STORE && other(touch.reader)),
              "%s: a race in shared memory", kernel);
      if (STORE)
        touch.writer = self;
      else
        touch.reader = other(touch.reader) ? MANY : self;
    }
  } else if (size_t offset = at - (uintptr_t)fake::arena; offset < fake::ARENA_BYTES) {
    REQUIRE(fake::allocated[offset / 2] && fake::allocated[(offset + BYTES - 1) / 2],
            "%s: a %s outside any allocation", kernel, STORE ? "store" : "load");
    REQUIRE(at % BYTES == 0, "%s: a misaligned access", kernel);
  }
}

}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

uint64_t exchange_in_warp(uint64_t own, int gap) {
  threads[threadIdx.x].offered = own;
  threads[threadIdx.x].gap = gap, threads[threadIdx.x].work = nullptr;
  pause(AT_SHUFFLE);
  return threads[threadIdx.x].given;
}

void with_whole_warp(void* own, void (*work)(void** all)) {
  Thread& thread = threads[threadIdx.x];
  thread.offered = (uint64_t)own, thread.gap = 0, thread.work = work;
  pause(AT_SHUFFLE);
}

void check_shared_row(const void* at, unsigned lane) {
  size_t offset = (uintptr_t)at - (uintptr_t)shared;
  REQUIRE(offset < SHARED_BYTES && offset % 16 == 0, "%s: a row that ldmatrix cannot load", kernel);
  threadIdx.x = threadIdx.x / 32 * 32 + lane;
  access<16, false>((uintptr_t)at);
}

#include "tensor_cores.h"

void run_grid(const char* name, const fake::Launch& launch, unsigned max_threads,
              const std::function<void()>& thread) {
  REQUIRE(launch.threads <= max_threads, "%s: more threads than its launch bounds", name);
  kernel = name, body = &thread, shared_bytes = launch.shared_bytes;
  gridDim = {launch.blocks[0], launch.blocks[1], launch.blocks[2]},
  blockDim = {launch.threads, 1, 1};
  // Blocks run in reverse order, to expose a kernel that relies on their order.
  for (unsigned z = gridDim.z; z--;)
    for (unsigned y = gridDim.y; y--;)
      for (unsigned x = gridDim.x; x--;) blockIdx = {x, y, z}, run_block();
}

#define HOOKS(bytes)                                                                       \
  extern "C" void __asan_load##bytes##_noabort(uintptr_t at) { access<bytes, false>(at); } \
  extern "C" void __asan_store##bytes##_noabort(uintptr_t at) { access<bytes, true>(at); }
HOOKS(1)
HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

    extern "C" void __asan_loadN_noabort(uintptr_t at, size_t bytes) {
  for (size_t i = 0; i < bytes; i += 2) access<2, false>(at + i);
}

extern "C" void __asan_storeN_noabort(uintptr_t at, size_t bytes) {
  for (size_t i = 0; i < bytes; i += 2) access<2, true>(at + i);
}

extern "C" void __asan_handle_no_return() {}
