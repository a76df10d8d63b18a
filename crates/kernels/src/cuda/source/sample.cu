// Samples a token, using a single block. Top-k and top-p need no sort: each comes down to a lowest
// allowed logit (the floor), which is found by a binary search over its bits.

// Maps a logit to an integer that sorts in the same order, with NaN below everything else.
HELPER unsigned ordinal(float logit) {
  unsigned bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Sums `amount` over the tokens whose logit is at or above `floor`.
template <class Amount>
HELPER double above(const float* logits, int count, unsigned floor, Amount amount) {
  double sum = 0.0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    if (ordinal(logits[i]) >= floor) sum += amount(i);
  }
  return across_block(sum, Plus());
}

// Finds the highest floor at which the sum of `amount` is positive and at least `needed`.
template <class Amount>
HELPER unsigned highest_floor(const float* logits, int count, double needed, Amount amount) {
  unsigned floor = 0;
#pragma unroll 1
  for (unsigned bit = 0x80000000u; bit > 0; bit /= 2) {
    double left = above(logits, count, floor | bit, amount);
    if (left > 0.0 && left >= needed) floor |= bit;
  }
  return floor;
}

// `weights` is scratch space for `count` numbers. If it is null, the kernel is greedy: it picks the
// largest logit, and the lowest id in a tie.
KERNEL __launch_bounds__(1024) sample(
    unsigned* token, const float* logits, double* weights, int count, float temperature,
    int top_k, float top_p, float min_p, float draw) {
  u64 best = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    best = Larger()(best, (u64)ordinal(logits[i]) << 32 | ~(unsigned)i);
  }
  unsigned likeliest = ~(unsigned)across_block(best, Larger());
  if (threadIdx.x == 0) *token = likeliest;
  if (!weights) return;

  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    weights[i] = exp((double)((logits[i] - logits[likeliest]) / temperature));
  }
  auto weight = [&](int i) { return weights[i]; };
  unsigned floor = 1;
  if (top_k > 0) floor = max(floor, highest_floor(logits, count, top_k, [](int) { return 1.0; }));
  if (top_p < 1.0f) {
    double needed = top_p * above(logits, count, floor, weight);
    floor = max(floor, highest_floor(logits, count, needed, weight));
  }
  __syncthreads();

  // Each thread sums the weights of one contiguous run of tokens. Thread 0 can then skip whole
  // runs, and only has to scan the one that the draw falls in.
  auto allowed = [&](int i) {
    return ordinal(logits[i]) >= floor && weights[i] >= min_p ? weights[i] : 0.0;
  };
  double *runs = (double*)shared + FOLD_BYTES / 8, own = 0.0;
  int length = (count + blockDim.x - 1) / blockDim.x, first = threadIdx.x * length;
  for (int i = first; i < min(count, first + length); i++) own += allowed(i);
  runs[threadIdx.x] = own;
  double left = draw * across_block(own, Plus());
  __syncthreads();
  if (threadIdx.x > 0) return;
  unsigned run = 0;
  while (run < blockDim.x && left >= runs[run]) left -= runs[run++];
  for (int i = run * length; i < count; i++) {
    left -= allowed(i);
    if (left < 0.0) {
      *token = i;
      return;
    }
  }
}
