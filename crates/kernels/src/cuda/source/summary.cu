// Digests and sketches. They are bit-identical to those computed on the host, so a rank and its
// reference can compare them even when they use different back ends.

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
template <class Real> HELPER u64 digest_word(Real real) { return __float_as_uint(widen(real)); }

// Each block summarises one row, STRETCH columns at a time. All threads load those columns and
// apply their signs. Then one thread for each entry of the sketch adds up that entry's columns in
// order.
KERNEL summarize(Summary* summaries, Array x, int cols) {
  float* stretch = (float*)shared + FOLD_BYTES / 4;
  float sketch = 0.0f, squares = 0.0f;
  u64 digest = 0;
  for (int first = 0; first < cols; first += STRETCH) {
    int count = min(STRETCH, cols - first);
    typed(x, [&](auto* elements) {
#pragma unroll 4
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        auto element = elements[(i64)blockIdx.x * cols + first + i];
        unsigned key = column_key(first + i);
        digest += digest_word(element) * key;
        stretch[i] = __uint_as_float(__float_as_uint(widen(element)) ^ (key & 0x80000000u));
      }
    });
    __syncthreads();
    if (threadIdx.x < SKETCH) {
#pragma unroll 8
      for (int i = threadIdx.x; i < count; i += SKETCH) {
        sketch += stretch[i];
        squares += stretch[i] * stretch[i];
      }
    }
    __syncthreads();
  }
  Summary* summary = summaries + blockIdx.x;
  if (threadIdx.x < SKETCH) {
    summary->sketch[threadIdx.x] = sketch;
    stretch[threadIdx.x] = squares;
  }
  digest = across_block(digest, Plus());
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < SKETCH; i++) squares += stretch[i];
  summary->norm = sqrt((double)squares);
  summary->digest = digest;
}
