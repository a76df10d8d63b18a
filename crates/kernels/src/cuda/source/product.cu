// Computes x·wᵀ + bias when cuBLAS cannot be used. Each result is one chain of fused multiply-adds
// from the first column to the last, so it does not depend on which other tokens or weight rows are
// in the launch.

HELPER i64 to_fixed(float value, int* overflow) {
  if (fabsf(value) < FIXED_LIMIT) return __double2ll_rn((double)value * FIXED_ONE);
  atomicOr(overflow, 1);
  return 0;
}

// Each block computes TILE by TILE results, and each thread computes two tokens by two rows of `w`.
// If `out` is FIXED, each group of `span` columns is summed separately, and those sums are added in
// fixed point.
KERNEL __launch_bounds__(TILE * TILE / 4, 2) product(
    Array out, Array x, Array w, Array bias, int tokens, int rows, int cols, int span,
    int* overflow) {
  constexpr int PITCH = DEPTH / 4 + 1, HALF = TILE / 2;
  float4 *x_tile = shared, *w_tile = shared + TILE * PITCH;
  int across = (rows + TILE - 1) / TILE;
  int first_token = blockIdx.x / across * TILE, first_row = blockIdx.x % across * TILE;
  int tall = min(TILE, tokens - first_token), wide = min(TILE, rows - first_row);
  int token = threadIdx.x / HALF * 2, row = threadIdx.x % HALF;
  bool busy = token < tall && row < wide;
  // At the edge of the matrix, a thread computes the last token or row twice but stores it once.
  const float4 *x0 = x_tile + token * PITCH, *x1 = x_tile + min(token + 1, tall - 1) * PITCH;
  const float4 *w0 = w_tile + row * PITCH, *w1 = w_tile + min(row + HALF, wide - 1) * PITCH;

  float sums[4] = {};
  i64 totals[4] = {};
  for (int begin = 0; begin < cols; begin += span) {
    int end = min(cols, begin + span);
    for (int col = begin; col < end; col += DEPTH) {
      int depth = min(DEPTH, end - col);
      __syncthreads();
      stage(x_tile, PITCH, x, (i64)first_token * cols + col, cols, tall, depth);
      stage(w_tile, PITCH, w, (i64)first_row * cols + col, cols, wide, depth);
      __syncthreads();
      if (!busy) continue;
#pragma unroll 4
      for (int k = 0; k < (depth + 3) / 4; k++) {
        float4 a0 = x0[k], a1 = x1[k], b0 = w0[k], b1 = w1[k];
        sums[0] = dot4(a0, b0, sums[0]);
        sums[1] = dot4(a0, b1, sums[1]);
        sums[2] = dot4(a1, b0, sums[2]);
        sums[3] = dot4(a1, b1, sums[3]);
      }
    }
    if (out.kind != FIXED) continue;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      totals[i] += to_fixed(sums[i], overflow);
      sums[i] = 0.0f;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int m = first_token + token + i / 2, n = first_row + row + i % 2 * HALF;
    if (m >= tokens || n >= rows) continue;
    float extra = bias.at ? get(bias, n) : 0.0f;
    i64 at = (i64)m * rows + n;
    if (out.kind == FIXED) ((i64*)out.at)[at] = totals[i] + to_fixed(extra, overflow);
    else put(out, at, sums[i] + extra);
  }
}
