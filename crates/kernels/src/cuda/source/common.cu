// Types and helpers that all the kernels use. The source includes no header, so NVRTC works without
// a CUDA toolkit. Upper-case constants that are not defined here come from compile.rs.
//
// The source is compiled with --fmad=false, so the compiler never fuses a multiply with an add, and
// each result comes from exactly the operations written here. Their order never depends on how many
// tokens, heads or rows a launch covers.

#define KERNEL extern "C" __global__ void
#define HELPER static __device__ __forceinline__

typedef long long i64;
typedef unsigned long long u64;

// Dynamic shared memory, whose size each launch chooses.
extern __shared__ float4 shared[];

struct Fp16 { unsigned short bits; };
struct Bf16 { unsigned short bits; };

// An array whose `kind` is FP32, FP16, BF16 or FIXED. `at` is null if an optional operand is
// absent.
struct Array {
  void* at;
  int kind;
};

#ifdef __CUDA_ARCH__
HELPER float widen(Fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

HELPER Fp16 to_fp16(float x) {
  Fp16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}
#else
HELPER float widen(Fp16 x) { return __builtin_bit_cast(_Float16, x); }
HELPER Fp16 to_fp16(float x) { return __builtin_bit_cast(Fp16, (_Float16)x); }
#endif

HELPER float widen(float x) { return x; }
HELPER float widen(Bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
HELPER float widen(i64 x) { return (float)((double)x / FIXED_ONE); }

HELPER Bf16 to_bf16(float x) {
  unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
}

// Calls `work` with a pointer to the array's element type, so that the branch on `kind` happens
// once and not inside the loops of `work`.
template <class Work> HELPER void typed(Array array, Work work) {
  if (array.kind == FP32) work((const float*)array.at);
  else if (array.kind == FP16) work((const Fp16*)array.at);
  else if (array.kind == BF16) work((const Bf16*)array.at);
  else work((const i64*)array.at);
}

HELPER float get(Array array, i64 index) {
  float value;
  typed(array, [&](auto* elements) { value = widen(elements[index]); });
  return value;
}

// Stores a value as the array's element type. This is where a result is rounded to the run's
// precision.
HELPER void put(Array array, i64 index, float value) {
  if (array.kind == FP32) ((float*)array.at)[index] = value;
  else if (array.kind == FP16) ((Fp16*)array.at)[index] = to_fp16(value);
  else ((Bf16*)array.at)[index] = to_bf16(value);
}

HELPER unsigned thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
HELPER int lane_index() { return threadIdx.x % 32; }
HELPER int warp_index() { return threadIdx.x / 32; }
HELPER float minus_infinity() { return __uint_as_float(0xff800000u); }
HELPER float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

HELPER float dot4(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

struct Plus {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Reduces `value` over each group of LANES lanes, and returns the result to all of them. The whole
// warp must call it.
template <int LANES = 32, class T, class Fold> HELPER T across_lanes(T value, Fold fold) {
#pragma unroll
  for (int gap = LANES / 2; gap > 0; gap /= 2) {
    value = fold(value, __shfl_xor_sync(0xffffffffu, value, gap));
  }
  return value;
}

// Reduces `value` over the whole block, using the first FOLD_BYTES of shared memory.
template <class T, class Fold> HELPER T across_block(T value, Fold fold) {
  value = across_lanes(value, fold);
  if (blockDim.x == 32) return value;
  T* warps = (T*)shared;
  __syncthreads();
  if (lane_index() == 0) warps[warp_index()] = value;
  __syncthreads();
  value = warps[0];
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = fold(value, warps[warp]);
  return value;
}

template <class T> struct alignas(4 * sizeof(T)) Quad { T x, y, z, w; };

// The fast path of `stage`, which loads four elements at a time. Each lane issues all the loads of
// a batch before it uses any, so that their latencies overlap.
template <class T>
HELPER void stage_quads(float4* tile, int pitch, const T* from, int stride, int rows, int quads) {
  constexpr int BATCH = 16 / sizeof(T);
#pragma unroll 1
  for (int first = warp_index() * BATCH; first < rows; first += blockDim.x / 32 * BATCH) {
#pragma unroll 1
    for (int quad = lane_index(); quad < quads; quad += 32) {
      Quad<T> batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        batch[i] = ((const Quad<T>*)(from + min(first + i, rows - 1) * stride))[quad];
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        Quad<T> q = batch[i];
        float4 wide = make_float4(widen(q.x), widen(q.y), widen(q.z), widen(q.w));
        if (first + i < rows) tile[(first + i) * pitch + quad] = wide;
      }
    }
  }
}

// The block copies `rows` by `cols` elements into shared memory as f32, and pads each row with
// zeros to a whole number of float4s. `pitch` is the row stride in float4s. It is odd, so that
// neighbouring rows fall in different banks. Inlining this function would make compilation several
// times slower.
static __device__ __noinline__ void stage(
    float4* tile, int pitch, Array from, i64 first, int stride, int rows, int cols) {
  typed(from, [&](auto* elements) {
    elements += first;
    if ((cols | stride) % 4 == 0 && (u64)elements % (4 * sizeof(*elements)) == 0) {
      return stage_quads(tile, pitch, elements, stride, rows, cols / 4);
    }
#pragma unroll 1
    for (int row = warp_index(); row < rows; row += blockDim.x / 32) {
#pragma unroll 1
      for (int col = lane_index(); col < (cols + 3) / 4 * 4; col += 32) {
        float value = col < cols ? widen(elements[row * stride + col]) : 0.0f;
        ((float*)(tile + row * pitch))[col] = value;
      }
    }
  });
}
