// Measures the peak rates of OMP_NUM_THREADS cores: arithmetic in registers, first writes to fresh
// pages, and reads from memory.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#ifdef __AVX512F__
#include <immintrin.h>
#define BYTES 64
#else
#define BYTES 32
#endif
typedef float floats __attribute__((vector_size(BYTES)));
enum { CHAINS = 12, ROUNDS = 30000000, STREAMS = 4 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// All threads start each measurement together, so that they compete for its whole length.
static double together(void) {
#pragma omp barrier
  return now();
}

static _Thread_local volatile float seed = 1e-9f;

// Sets `limit` to the GFLOP/s of `step`, which does `flops` for each lane.
#define PEAK(limit, flops, step)                                       \
  {                                                                    \
    floats x = {0}, sums[CHAINS];                                      \
    x += seed;                                                         \
    for (int i = 0; i < CHAINS; i++) sums[i] = x + (float)i;           \
    double began = together();                                         \
    for (int round = 0; round < ROUNDS; round++) {                     \
      _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] = step; \
    }                                                                  \
    double seconds = now() - began;                                    \
    for (int i = 0; i < CHAINS; i++) x += sums[i];                     \
    seed = x[0] * 1e-12f;                                              \
    limit = 1e-9 * flops * (BYTES / 4) * CHAINS * ROUNDS / seconds;    \
  }

static void measure(double *limits) {
  PEAK(limits[0], 2, sums[i] * x + x)
#ifdef __AVX512BF16__
  PEAK(limits[1], 4, _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x))
#endif
  size_t size = 1 << 29, each = size / BYTES / STREAMS;
  floats *memory = aligned_alloc(1 << 21, size), sums[STREAMS] = {0};
  madvise(memory, size, MADV_HUGEPAGE);
  double began = together();
  memset(memory, 1, size);
  limits[2] = 1e-9 * size / (now() - began);
  began = together();
  for (int pass = 0; pass < 16; pass++) {
    for (size_t at = 0; at < each; at++) {
      for (int i = 0; i < STREAMS; i++) sums[i] += memory[i * each + at];
    }
  }
  limits[3] = 16e-9 * size / (now() - began);
  seed = (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

int main(void) {
  double limits[4] = {0};
#pragma omp parallel reduction(+ : limits)
  measure(limits);
  printf("%f %f %f %f\n", limits[0], limits[1], limits[2], limits[3]);
}
