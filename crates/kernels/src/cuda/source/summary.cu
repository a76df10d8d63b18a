// Digests and sketches, as the host defines them, so a rank and its reference can compare them even
// when they use different back ends. Digests and unkeyed sketches have the same bits as the host's.

struct Summary {
  float sketch[SKETCH];
  double norm;
  u64 digest;
};

HELPER unsigned column_key(unsigned column) {
  unsigned mixed = (column + 1) * 0x9e3779b1u;
  mixed = (mixed ^ mixed >> 15) * 0x85ebca6bu;
  return (mixed ^ mixed >> 13) | 1;
}

// Each warp computes the digest of one row.
KERNEL row_digests(unsigned* digests, Array matrix, int cols) {
  unsigned digest = 0;
  for (int col = threadIdx.x; col < cols; col += 32) {
    i64 at = (i64)blockIdx.x * cols + col;
    unsigned bits =
        matrix.kind == FP32 ? ((unsigned*)matrix.at)[at] : ((unsigned short*)matrix.at)[at];
    digest += (bits ^ bits >> 16) * column_key(col);
  }
  digest = across_lanes(digest, Plus());
  if (threadIdx.x == 0) digests[blockIdx.x] = digest;
}

HELPER u64 digest_word(i64 fixed) { return fixed; }
template <class Real> HELPER u64 digest_word(Real real) {
  return __float_as_uint(widen(real) + 0.0f);
}

// Each block summarises one row, STRETCH columns at a time. All threads load those columns, weight
// them and place each in line with its entry of the sketch. Then one thread for each entry adds up
// that entry's columns in order.
KERNEL summarize(Summary* summaries, Array x, int cols, int keyed, unsigned first_key) {
  float* stretch = (float*)shared + FOLD_BYTES / 4;
  unsigned offset = keyed ? column_key(first_key + blockIdx.x) : 0;
  unsigned weight_bits = keyed ? 0x801fffffu : 0x80000000u;
  float sketch = 0.0f;
  double squares = 0.0;
  u64 digest = 0;
  for (int first = 0; first < cols; first += STRETCH) {
    int count = min(STRETCH, (cols - first + SKETCH - 1) / SKETCH * SKETCH);
    typed(x, [&](auto* elements) {
#pragma unroll 4
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        int group = i / SKETCH * SKETCH;
        unsigned rotation = keyed ? column_key(offset + first + group) >> 24 : 0;
        float weighted = 0.0f;
        if (first + i < cols) {
          auto element = elements[(i64)blockIdx.x * cols + first + i];
          unsigned key = column_key(offset + first + i);
          float value = widen(element);
          digest += digest_word(element) * key;
          squares += (double)value * value;
          weighted = value * __uint_as_float((key & weight_bits) | 0x3f800000u);
        }
        stretch[group + (i + rotation) % SKETCH] = weighted;
      }
    });
    __syncthreads();
    if (threadIdx.x < SKETCH) {
#pragma unroll 8
      for (int i = threadIdx.x; i < count; i += SKETCH) sketch += stretch[i];
    }
    __syncthreads();
  }
  Summary* summary = summaries + blockIdx.x;
  if (threadIdx.x < SKETCH) summary->sketch[threadIdx.x] = keyed ? sketch * (8.0f / 9.0f) : sketch;
  digest = across_block(digest, Plus());
  squares = across_block(squares, Plus());
  if (threadIdx.x > 0) return;
  summary->norm = sqrt(squares);
  summary->digest = digest;
}

// Moves each element up or down, by `relative` times its size and by at least `smallest`.
KERNEL perturb(int count, Array out, Array x, unsigned key, float relative, float smallest) {
  unsigned at = thread_index();
  if (at >= count) return;
  float value = get(x, at), step = fmaxf(fabsf(value) * relative, smallest);
  put(out, at, column_key(key + at) >> 31 ? value - step : value + step);
}
