// Causal attention with an online softmax.
//
// The keys are split into segments, and each segment into tiles of 32, at fixed positions. A
// token's result is therefore bit-identical however the prompt is chunked. Segments run in
// parallel, so even one token can keep the whole GPU busy when its context is long.

// The arguments of `attend`. The keys and values are laid out as [position][head][dim].
struct Attention {
  Array out, queries, keys, values;
  const int* kv_of;
  // The per-segment results. For each token, head and segment, it holds `dim` weighted sums, the
  // highest score and the total weight. It is null when there is only one segment, whose result
  // goes straight to `out`.
  float* pieces;
  int tokens, start, heads, kv_heads, dim;
  float scale;
  // A token sees the latest `window` tokens. A `cap` of 0 leaves the scores as they are, and
  // `sinks` may be absent.
  int window;
  float cap;
  Array sinks;
};

HELPER bool sees(const Attention& a, int position, int key) {
  return key <= position && key > position - a.window;
}

HELPER float score_of(const Attention& a, float product) {
  return a.cap > 0.0f ? a.cap * tanhf(product * a.scale / a.cap) : product * a.scale;
}

// The start of the first tile, from `begin` on, that the token at `position` or a later one sees.
HELPER int first_tile(const Attention& a, int begin, int position, int tile) {
  int key = position + 1 - a.window;
  return key > begin ? key / tile * tile : begin;
}

// What is subtracted from the scores. Before its window begins, a token has no highest score.
HELPER float shift_for(float top) { return top == minus_infinity() ? 0.0f : top; }

// Adds the weight of a head's sink to a total in which the score `top` weighs `unit`.
HELPER float with_sink(float total, Array sinks, int head, float top, float unit) {
  return sinks.at ? total + unit * expf(get(sinks, head) - top) : total;
}

// Each block handles QUERIES tokens of one head against one segment, and each warp handles four of
// those tokens. A lane scores one key of the tile, and then sums every 32nd column of the values.
template <int COLUMNS> HELPER void attend(const Attention& a) {
  int quads = (a.dim + 3) / 4, pitch = quads | 1, lane = lane_index();
  float4 *queries = shared, *tile = queries + QUERIES * pitch;
  float4* weights = tile + 32 * pitch + warp_index() * 32;
  int first = blockIdx.x * QUERIES, head = blockIdx.y, segment = blockIdx.z;
  int count = min(QUERIES, a.tokens - first), own = warp_index() * 4;
  int begin = segment * SEGMENT, end = min(begin + SEGMENT, a.start + first + count);
  begin = first_tile(a, begin, a.start + first, 32);
  if (begin >= end) return;
  int position = a.start + first + own;
  i64 width = (i64)a.heads * a.dim, kv_width = (i64)a.kv_heads * a.dim;
  stage(queries, pitch, a.queries, first * width + head * a.dim, width, count, a.dim);

  float top[4], total[4] = {}, sums[4][COLUMNS] = {};
#pragma unroll
  for (int i = 0; i < 4; i++) top[i] = minus_infinity();
  for (int key = begin; key < end; key += 32) {
    int keys = min(32, end - key);
    i64 from = key * kv_width + a.kv_of[head] * a.dim;
    __syncthreads();
    stage(tile, pitch, a.keys, from, kv_width, keys, a.dim);
    __syncthreads();
    if (own < count) {
      float score[4] = {};
#pragma unroll 2
      for (int quad = 0; quad < quads; quad++) {
        float4 part = tile[min(lane, keys - 1) * pitch + quad];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          score[i] = dot4(queries[min(own + i, count - 1) * pitch + quad], part, score[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        score[i] = sees(a, position + i, key + lane) ? score_of(a, score[i]) : minus_infinity();
        float higher = fmaxf(top[i], across_lanes(score[i], Larger()));
        float fade = expf(top[i] - shift_for(higher));
        top[i] = higher;
        score[i] = expf(score[i] - shift_for(higher));
        total[i] = fmaf(total[i], fade, score[i]);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) sums[i][c] *= fade;
      }
      weights[lane] = make_float4(score[0], score[1], score[2], score[3]);
    }
    __syncthreads();
    stage(tile, pitch, a.values, from, kv_width, keys, a.dim);
    __syncthreads();
    if (own >= count) continue;
#pragma unroll 1
    for (int k = 0; k < keys; k++) {
      float4 packed = weights[k];
      float weight[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) {
        float value = lane + 32 * c < a.dim ? ((float*)(tile + k * pitch))[lane + 32 * c] : 0.0f;
#pragma unroll
        for (int i = 0; i < 4; i++) {
          // Unseen tokens are skipped outright, because a NaN times a weight of zero is still NaN.
          if (sees(a, position + i, key + k)) sums[i][c] = fmaf(weight[i], value, sums[i][c]);
        }
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if (own + i >= count) continue;
    float all = across_lanes(total[i], Plus());
    if (!a.pieces) all = with_sink(all, a.sinks, head, top[i], 1.0f);
    i64 row = (i64)(first + own + i) * a.heads + head;
    i64 piece = (row * gridDim.z + segment) * (a.dim + 2);
    // The sums go through shared memory, so that the loop that divides and rounds them need not be
    // unrolled.
    float* own_sums = (float*)(tile + own / 4 * pitch);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      if (lane + 32 * c < a.dim) own_sums[lane + 32 * c] = sums[i][c];
    }
#pragma unroll 1
    for (int col = lane; col < a.dim; col += 32) {
      if (a.pieces) a.pieces[piece + col] = own_sums[col];
      else put(a.out, row * a.dim + col, own_sums[col] / all);
    }
    if (a.pieces && lane < 2) a.pieces[piece + a.dim + lane] = lane == 0 ? top[i] : all;
  }
}

#define ATTEND(name, dim_limit)                                                                  \
  KERNEL __launch_bounds__(QUERIES * 8) name(                                                    \
      Array out, Array queries, Array keys, Array values, const int* kv_of, float* pieces,       \
      int tokens, int start, int heads, int kv_heads, int dim, float scale, int window,          \
      float cap, Array sinks) {                                                                  \
    attend<dim_limit / 32>(                                                                      \
        {out, queries, keys, values, kv_of, pieces, tokens, start, heads, kv_heads, dim, scale,  \
         window, cap, sinks});                                                                   \
  }
ATTEND(attend_128, 128)
ATTEND(attend_256, 256)
ATTEND(attend_512, 512)

// Combines the results of the segments that each token attends to. If there is only one, the output
// is bit-identical to what `attend` would have written directly.
KERNEL join_segments(
    int count, Array out, const float* pieces, int start, int heads, int dim, int segments,
    int window, Array sinks, float unit) {
  unsigned at = thread_index();
  if (at >= count) return;
  int row = at / dim, position = start + row / heads;
  int first = position < window ? 0 : (position + 1 - window) / SEGMENT;
  int seen = position / SEGMENT + 1 - first;
  const float* own = pieces + ((i64)row * segments + first) * (dim + 2);
  float top = minus_infinity(), sum = -0.0f, total = 0.0f;
  for (int s = 0; s < seen; s++) top = fmaxf(top, own[s * (dim + 2) + dim]);
  for (int s = 0; s < seen; s++, own += dim + 2) {
    float fade = expf(own[dim] - top);
    sum = fmaf(own[at % dim], fade, sum);
    total = fmaf(own[dim + 1], fade, total);
  }
  put(out, at, sum / with_sink(total, sinks, row % heads, top, unit));
}
