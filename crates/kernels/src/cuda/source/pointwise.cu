// The elementwise kernels, which use one thread for each of `count` results, and RMSNorm.

// Copies `width` columns of `x`, starting at `first`. Columns outside `x` read as zero.
KERNEL window(int count, Array out, Array x, int cols, int first, int width) {
  unsigned at = thread_index();
  if (at >= count) return;
  int col = first + (int)(at % width);
  put(out, at, col >= 0 && col < cols ? get(x, (i64)(at / width) * cols + col) : 0.0f);
}

// Gathers rows of `matrix`. A negative index gives a row of zeros.
KERNEL pick_rows(int count, Array out, Array matrix, const int* rows, int cols) {
  unsigned at = thread_index();
  if (at >= count) return;
  int row = rows[at / cols];
  put(out, at, row < 0 ? 0.0f : get(matrix, (i64)row * cols + at % cols));
}

// Gathers `width` columns of `x`. A negative index gives a column of zeros.
KERNEL pick_cols(int count, Array out, Array x, const int* picked, int cols, int width) {
  unsigned at = thread_index();
  if (at >= count) return;
  int col = picked[at % width];
  put(out, at, col < 0 ? 0.0f : get(x, (i64)(at / width) * cols + col));
}

// Adds `y` to `x`. `y` is repeated every `period` elements, so it can be a bias.
KERNEL add(int count, Array out, Array x, Array y, int period) {
  unsigned at = thread_index();
  if (at < count) put(out, at, get(x, at) + get(y, at % period));
}

// Adds each row of `x` to the row of `total` that `rows` lists for it. One thread does a whole
// column, so a row that is listed twice gets its terms in order.
KERNEL index_add(int cols, Array total, Array x, const int* rows, int count) {
  unsigned col = thread_index();
  if (col >= cols) return;
  for (int row = 0; row < count; row++) {
    i64 from = (i64)row * cols + col, to = (i64)rows[row] * cols + col;
    if (total.kind == FIXED) ((u64*)total.at)[to] += ((const u64*)x.at)[from];
    else put(total, to, get(total, to) + get(x, from));
  }
}

KERNEL scale_rows(int count, Array out, Array x, const float* factors, int cols) {
  unsigned at = thread_index();
  if (at < count) put(out, at, get(x, at) * factors[at / cols]);
}

KERNEL gate_sigmoid(int count, Array out, Array x, Array gates) {
  unsigned at = thread_index();
  if (at < count) put(out, at, get(x, at) * sigmoid(get(gates, at)));
}

// SiLU and GELU's tanh form differ only in the two constants.
KERNEL gate_swish(int count, Array out, Array x, Array gates, float linear, float cubic) {
  unsigned at = thread_index();
  if (at >= count) return;
  float raw = get(gates, at);
  put(out, at, get(x, at) * (raw * sigmoid(raw * (linear + cubic * raw * raw))));
}

// Comparisons keep a NaN, which `fminf` and `fmaxf` would drop.
KERNEL gate_clamped(int count, Array out, Array x, Array gates, float alpha, float limit) {
  unsigned at = thread_index();
  if (at >= count) return;
  float raw = get(gates, at), up = get(x, at);
  raw = raw > limit ? limit : raw;
  up = up > limit ? limit : up < -limit ? -limit : up;
  put(out, at, (up + 1.0f) * (raw * sigmoid(alpha * raw)));
}

KERNEL rope(int count, Array out, Array x, Array cos_sin, int cols, int head_dim, int pairs) {
  unsigned at = thread_index();
  if (at >= count) return;
  int place = at % head_dim;
  float value = get(x, at);
  if (place < 2 * pairs) {
    i64 turn = (i64)(at / cols) * 2 * pairs + place % pairs;
    float partner = place < pairs ? -get(x, at + pairs) : get(x, at - pairs);
    value = value * get(cos_sin, turn) + partner * get(cos_sin, turn + pairs);
  }
  put(out, at, value);
}

KERNEL convolve(int count, Array out, Array x, Array weights, int cols, int taps) {
  unsigned at = thread_index();
  if (at >= count) return;
  float sum = 0.0f;
  for (int tap = 0; tap < taps; tap++) {
    sum += get(x, at + (i64)tap * cols) * get(weights, at % cols * taps + tap);
  }
  put(out, at, sum * sigmoid(sum));
}

// Each block normalises one row.
KERNEL rms_norm(Array out, Array x, Array weight, int cols, float offset, float eps) {
  i64 row = (i64)blockIdx.x * cols;
  float squares = 0.0f;
  typed(x, [&](auto* elements) {
    for (int col = threadIdx.x; col < cols; col += blockDim.x) {
      float value = widen(elements[row + col]);
      squares = fmaf(value, value, squares);
    }
  });
  float scale = 1.0f / sqrtf(across_block(squares, Plus()) / cols + eps);
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {
    put(out, row + col, get(x, row + col) * scale * (offset + get(weight, col)));
  }
}
