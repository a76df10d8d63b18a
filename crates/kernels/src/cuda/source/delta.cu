// The gated delta rule. `delta_steps` first computes everything that does not depend on the state,
// for all tokens in parallel. That leaves little work in the sequential loop over tokens.

// Each warp handles one token and value head, and writes its step: the normalised query, the
// normalised key, the decay and beta (the strength of the update).
KERNEL delta_steps(
    float* steps, Array qkv, Array a, Array b, Array a_log, Array dt_bias, const int* key_of,
    int cols, int heads, int key_heads, int key_dim) {
  int token = blockIdx.x / heads, head = blockIdx.x % heads;
  float* step = steps + (i64)blockIdx.x * (2 * key_dim + 2);
  for (int is_key = 0; is_key < 2; is_key++) {
    i64 from = (i64)token * cols + (is_key * key_heads + key_of[head]) * key_dim;
    float squares = 0.0f;
    for (int i = threadIdx.x; i < key_dim; i += 32) {
      float value = get(qkv, from + i);
      squares = fmaf(value, value, squares);
    }
    float length = is_key ? 1.0f : 1.0f / sqrtf((float)key_dim);
    float scale = length / sqrtf(across_lanes(squares, Plus()) + 1e-6f);
    for (int i = threadIdx.x; i < key_dim; i += 32) {
      step[is_key * key_dim + i] = get(qkv, from + i) * scale;
    }
  }
  if (threadIdx.x > 0) return;
  float rate = get(a, blockIdx.x) + get(dt_bias, head);
  step[2 * key_dim] = expf(-expf(get(a_log, head)) * (rate > 20.0f ? rate : log1pf(expf(rate))));
  step[2 * key_dim + 1] = sigmoid(get(b, blockIdx.x));
}

// The columns of the state are independent of each other. Each group of LANES lanes keeps one
// column in registers for the whole chunk.
template <int LANES> HELPER void delta(
    Array out, float* next, Array state, const float* __restrict__ steps, Array qkv, int tokens,
    int cols, int key_dim, int value_dim) {
  int head = blockIdx.y, heads = gridDim.y, lane = threadIdx.x % LANES;
  // Lanes past the last column recompute that column without storing it, because every lane must
  // take part in the shuffles.
  int wanted = thread_index() / LANES, col = min(wanted, value_dim - 1);
  i64 corner = (i64)head * key_dim * value_dim + col;
  float cells[CELLS], keys[CELLS];
#pragma unroll
  for (int c = 0; c < CELLS; c++) {
    int i = lane + c * LANES;
    cells[c] = i < key_dim ? get(state, corner + i * value_dim) : 0.0f;
  }
  for (int token = 0; token < tokens; token++) {
    const float* step = steps + ((i64)token * heads + head) * (2 * key_dim + 2);
    float value = get(qkv, (i64)(token + 1) * cols - (heads - head) * value_dim + col);
    float decay = step[2 * key_dim], recalled = 0.0f, read = 0.0f;
#pragma unroll
    for (int c = 0; c < CELLS; c++) {
      int i = lane + c * LANES;
      keys[c] = i < key_dim ? step[key_dim + i] : 0.0f;
      cells[c] *= decay;
      recalled = fmaf(cells[c], keys[c], recalled);
    }
    float change = (value - across_lanes<LANES>(recalled, Plus())) * step[2 * key_dim + 1];
#pragma unroll
    for (int c = 0; c < CELLS; c++) {
      int i = lane + c * LANES;
      if (i >= key_dim) continue;
      cells[c] = fmaf(keys[c], change, cells[c]);
      read = fmaf(cells[c], step[i], read);
    }
    read = across_lanes<LANES>(read, Plus());
    if (lane == 0 && wanted == col) put(out, ((i64)token * heads + head) * value_dim + col, read);
  }
#pragma unroll
  for (int c = 0; c < CELLS; c++) {
    int i = lane + c * LANES;
    if (i < key_dim && wanted == col) next[corner + i * value_dim] = cells[c];
  }
}

#define DELTA(name, dim_limit)                                                                   \
  KERNEL name(                                                                                   \
      Array out, float* next, Array state, const float* steps, Array qkv, int tokens, int cols,  \
      int key_dim, int value_dim) {                                                              \
    delta<dim_limit / CELLS>(out, next, state, steps, qkv, tokens, cols, key_dim, value_dim); \
  }
DELTA(delta_128, 128)
DELTA(delta_256, 256)
DELTA(delta_512, 512)
