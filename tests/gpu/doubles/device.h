// CUDA C++'s built-ins, defined for the host's compiler. threads.cpp runs the kernels.
#pragma once

#include <math.h>

#include <tuple>
#include <utility>

#include "fake_gpu.h"

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct alignas(16) float4 {
  float x, y, z, w;
};
struct Index {
  unsigned x, y, z;
};

#pragma GCC visibility push(hidden)
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern float4 shared[];
void __syncthreads();
uint64_t exchange_in_warp(uint64_t own, int gap);
void emulate_ldmatrix(unsigned* fragment, const unsigned short* row, bool transposed);
void emulate_mma(float* sums, const unsigned* operands, bool is_bf16);
// Waits for the whole warp, and then calls `work` once with every lane's `own`.
void with_whole_warp(void* own, void (*work)(void** all));
// Checks a read of 16 bytes of shared memory that a lane asked for.
void check_shared_row(const void* at, unsigned lane);
void run_grid(const char* name, const fake::Launch& launch, unsigned max_threads,
              const std::function<void()>& thread);
#pragma GCC visibility pop

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int gap) {
  REQUIRE(lanes == ~0u, "a shuffle over part of a warp");
  union {
    uint64_t bits;
    T value;
  } word{0};
  word.value = value;
  word.bits = exchange_in_warp(word.bits, gap);
  return word.value;
}

template <class T>
inline T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
inline T max(T a, T b) {
  return a > b ? a : b;
}
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline long long __double2ll_rn(double value) { return llrint(value); }
inline void atomicOr(int* at, int bits) { *at |= bits; }

// The host passes each argument in 16 zero-padded bytes, and ends the list with a null.
template <class T>
T take(const char* name, void**& next) {
  auto* slot = (uint64_t*)*next++;
  REQUIRE(slot, "%s: too few arguments", name);
  REQUIRE(sizeof(T) > 4 || (slot[0] >> 32 == 0 && slot[1] == 0), "%s: memory for a number", name);
  REQUIRE(sizeof(T) == 4 || !slot[0] || slot[0] - (uint64_t)fake::arena < fake::ARENA_BYTES,
          "%s: a pointer that is not to device memory", name);
  return *(T*)slot;
}

template <class... Parameters>
std::function<void()> bind_kernel(const char* name, void (*kernel)(Parameters...),
                                  unsigned max_threads, fake::Launch launch, void** next) {
  std::tuple<Parameters...> arguments{take<Parameters>(name, next)...};
  REQUIRE(!*next, "%s: too many arguments", name);
  return [=] { run_grid(name, launch, max_threads, [&] { std::apply(kernel, arguments); }); };
}

#define EXPORT(name, max_threads)                                                     \
  extern "C" __attribute__((visibility("default"))) std::function<void()> bind_##name( \
      const fake::Launch& launch, void** arguments) {                                  \
    return bind_kernel(#name, name, max_threads, launch, arguments);                  \
  }
