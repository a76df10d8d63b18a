// Causal attention on tensor cores, for fp16 and bf16, with an online softmax.
//
// Each block handles MMA_QUERIES tokens of one head, and each of its four warps handles 16 of them.
// Both products are made of mma.m16n8k16 instructions. In their fragments a lane holds two rows,
// `lane / 4` and the one 8 below, and in every 8 columns the two from `lane % 4 * 2`.

struct Fragment { unsigned x, y, z, w; };
struct alignas(16) EightHalves { unsigned pairs[4]; };

#ifdef __CUDA_ARCH__
// Loads four 8x8 matrices from shared memory. Lanes 8i to 8i+7 give the rows of matrix i.
template <bool TRANSPOSED> HELPER Fragment load_matrices(const unsigned short* row) {
  Fragment f = {};
#if __CUDA_ARCH__ >= 800
  unsigned at = (unsigned)__cvta_generic_to_shared(row);
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(at) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(at) : "memory");
  }
#endif
  return f;
}

// Adds the product of the 16x16 matrix `a` and the 16x8 matrix in `b0` and `b1` to `sums`.
template <int KIND> HELPER void mma(float (&sums)[4], Fragment a, unsigned b0, unsigned b1) {
#define MMA(type)                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "       \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"              \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])         \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (KIND == BF16) MMA("bf16");
  else MMA("f16");
#endif
}
#else
template <bool TRANSPOSED> HELPER Fragment load_matrices(const unsigned short* row) {
  Fragment f;
  emulate_ldmatrix(&f.x, row, TRANSPOSED);
  return f;
}

template <int KIND> HELPER void mma(float (&sums)[4], Fragment a, unsigned b0, unsigned b1) {
  unsigned operands[6] = {a.x, a.y, a.z, a.w, b0, b1};
  emulate_mma(sums, operands, KIND == BF16);
}
#endif

// Rounds two weights to 16 bits and packs them. What the rounding lost is left in the arguments.
template <int KIND> HELPER unsigned take_pair(float& first, float& second) {
  auto take = [](float& value) -> unsigned {
    auto rounded = [&] {
      if constexpr (KIND == BF16) return to_bf16(value);
      else return to_fp16(value);
    }();
    value -= widen(rounded);
    return rounded.bits;
  };
  unsigned low = take(first);
  return low | take(second) << 16;
}

struct Smaller {
  __device__ int operator()(int a, int b) const { return a < b ? a : b; }
};

// The block copies `rows` rows of `dim` elements into a tile of ROWS rows, and pads it with zeros.
// If `exponent` is not 0, each group of elements that holds a NaN or an infinity becomes zeros, and
// the result is the first row in which this thread met one. Otherwise the result is ROWS.
template <int ROWS, int DIM> HELPER int stage_halves(
    unsigned short* tile, const unsigned short* from, i64 stride, int rows, int dim,
    unsigned exponent) {
  constexpr int ROWS_A_PASS = MMA_THREADS / (DIM / 8), BATCH = 4;
  int col = threadIdx.x % (DIM / 8) * 8, first_bad = ROWS;
#pragma unroll 1
  for (int first = threadIdx.x / (DIM / 8); first < ROWS; first += BATCH * ROWS_A_PASS) {
    EightHalves batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      int row = first + i * ROWS_A_PASS;
      if (row < rows && col < dim) batch[i] = *(const EightHalves*)(from + row * stride + col);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      int row = first + i * ROWS_A_PASS;
      bool is_bad = false;
#pragma unroll
      for (unsigned pair : batch[i].pairs) {
        is_bad |= (pair & exponent) == exponent || (pair >> 16 & exponent) == exponent;
      }
      if (exponent && is_bad) batch[i] = {}, first_bad = min(first_bad, row);
      *(EightHalves*)(tile + row * (DIM + 8) + col) = batch[i];
    }
  }
  return first_bad;
}

// If `a.pieces` is set, each block takes one segment of the keys, and `join_segments` follows.
template <int KIND, int DIM> HELPER void attend_mma(const Attention& a) {
  // The padding puts the 8 rows of a matrix in different banks.
  constexpr int KEYS = MMA_TILE_ELEMENTS / DIM, PITCH = DIM + 8, NO_KEY = 0x7fffffff;
  unsigned short *queries = (unsigned short*)shared, *keys = queries + MMA_QUERIES * PITCH;
  unsigned short* values = keys + KEYS * PITCH;
  // The last tokens have the most keys, so their blocks start first.
  int first = (gridDim.x - 1 - blockIdx.x) * MMA_QUERIES, head = blockIdx.y, lane = lane_index();
  int count = min(MMA_QUERIES, a.tokens - first), own = warp_index() * 16;
  int begin = blockIdx.z * SEGMENT, end = a.start + first + count;
  if (a.pieces) end = min(end, begin + SEGMENT);
  begin = first_tile(a, begin, a.start + first, KEYS);
  if (begin >= end) return;
  int position = a.start + first + own + lane / 4, first_bad_key = NO_KEY;
  i64 width = (i64)a.heads * a.dim, kv_width = (i64)a.kv_heads * a.dim;
  auto halves = [](Array array) { return (const unsigned short*)array.at; };
  stage_halves<MMA_QUERIES, DIM>(
      queries, halves(a.queries) + first * width + head * a.dim, width, count, a.dim, 0);

  float top[2] = {minus_infinity(), minus_infinity()}, total[2] = {}, sums[DIM / 8][4] = {};
#pragma unroll 1
  for (int key = begin; key < end; key += KEYS) {
    i64 from = key * kv_width + a.kv_of[head] * a.dim;
    __syncthreads();
    stage_halves<KEYS, DIM>(keys, halves(a.keys) + from, kv_width, end - key, a.dim, 0);
    // A NaN times a weight of zero is still NaN, and would reach earlier tokens. Such a value is
    // left out here, and the tokens that attend to it are made NaN at the end.
    int bad = stage_halves<KEYS, DIM>(
        values, halves(a.values) + from, kv_width, end - key, a.dim, KIND == BF16 ? 0x7f80 : 0x7c00);
    if (bad < KEYS) first_bad_key = min(first_bad_key, key + bad);
    __syncthreads();
    if (own >= count || key > a.start + first + own + 15) continue;

    float scores[KEYS / 8][4] = {};
#pragma unroll 2
    for (int col = 0; col < a.dim; col += 16) {
      Fragment q = load_matrices<false>(queries + (own + lane % 16) * PITCH + col + lane / 16 * 8);
#pragma unroll
      for (int n = 0; n < KEYS / 16; n++) {
        int row = n * 16 + lane / 16 * 8 + lane % 8;
        Fragment k = load_matrices<false>(keys + row * PITCH + col + lane / 8 % 2 * 8);
        mma<KIND>(scores[2 * n], q, k.x, k.y);
        mma<KIND>(scores[2 * n + 1], q, k.z, k.w);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float higher = top[row];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2][2 * row + i % 2];
        bool is_seen = sees(a, position + 8 * row, key + i / 2 * 8 + lane % 4 * 2 + i % 2);
        score = is_seen ? score_of(a, score) : minus_infinity();
        higher = fmaxf(higher, score);
      }
      higher = across_lanes<4>(higher, Larger());
      float fade = expf(top[row] - shift_for(higher));
      top[row] = higher, total[row] *= fade;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2][2 * row + i % 2];
        score = expf(score - shift_for(higher)) * MMA_WEIGHT_SCALE;
        total[row] += score;
      }
#pragma unroll
      for (int n = 0; n < DIM / 8; n++) sums[n][2 * row] *= fade, sums[n][2 * row + 1] *= fade;
    }
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
      // Each weight is multiplied in two 16-bit terms. With one, its rounding would be as large as
      // that of the result, and this kernel would need wider bounds than the other.
      float(&left)[4] = scores[2 * step], (&right)[4] = scores[2 * step + 1];
      Fragment terms[2];
#pragma unroll
      for (Fragment& term : terms) {
        term.x = take_pair<KIND>(left[0], left[1]), term.y = take_pair<KIND>(left[2], left[3]);
        term.z = take_pair<KIND>(right[0], right[1]), term.w = take_pair<KIND>(right[2], right[3]);
      }
#pragma unroll
      for (int n = 0; n < DIM / 16; n++) {
        if (n * 16 >= a.dim) continue;
        int row = step * 16 + lane % 16;
        Fragment v = load_matrices<true>(values + row * PITCH + n * 16 + lane / 16 * 8);
#pragma unroll
        for (Fragment term : terms) {
          mma<KIND>(sums[2 * n], term, v.x, v.y);
          mma<KIND>(sums[2 * n + 1], term, v.z, v.w);
        }
      }
    }
  }

  first_bad_key = across_block(first_bad_key, Smaller());
#pragma unroll
  for (int row = 0; row < 2; row++) {
    float all = across_lanes<4>(total[row], Plus());
    if (!a.pieces) all = with_sink(all, a.sinks, head, top[row], MMA_WEIGHT_SCALE);
    if (first_bad_key <= position + 8 * row) all = __uint_as_float(0x7fc00000u);
    int token = own + lane / 4 + 8 * row;
    if (token >= count) continue;
    i64 out_row = (i64)(first + token) * a.heads + head;
    i64 piece = (out_row * gridDim.z + blockIdx.z) * (a.dim + 2);
    float inverse = 1.0f / all;
#pragma unroll
    for (int n = 0; n < DIM / 8; n++) {
      int col = n * 8 + lane % 4 * 2;
      float x = sums[n][2 * row], y = sums[n][2 * row + 1];
      if (col >= a.dim) continue;
      if (a.pieces) {
        a.pieces[piece + col] = x, a.pieces[piece + col + 1] = y;
      } else {
        x *= inverse, y *= inverse;
        ((unsigned*)a.out.at)[(out_row * a.dim + col) / 2] = take_pair<KIND>(x, y);
      }
    }
    if (a.pieces && lane % 4 < 2) a.pieces[piece + a.dim + lane % 4] = lane % 4 ? all : top[row];
  }
}

#define ATTEND_MMA(name, kind, dim_limit)                                                        \
  KERNEL __launch_bounds__(MMA_THREADS) name(                                                    \
      Array out, Array queries, Array keys, Array values, const int* kv_of, float* pieces,       \
      int tokens, int start, int heads, int kv_heads, int dim, float scale, int window,          \
      float cap, Array sinks) {                                                                  \
    attend_mma<kind, dim_limit>(                                                                 \
        {out, queries, keys, values, kv_of, pieces, tokens, start, heads, kv_heads, dim, scale,  \
         window, cap, sinks});                                                                   \
  }
ATTEND_MMA(attend_mma_bf16_128, BF16, 128)
ATTEND_MMA(attend_mma_bf16_256, BF16, 256)
ATTEND_MMA(attend_mma_fp16_128, FP16, 128)
ATTEND_MMA(attend_mma_fp16_256, FP16, 256)
