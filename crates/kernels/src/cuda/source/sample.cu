// Picking a token, in one block. The filters need no sort: each is a floor, found bit by bit.

// An integer that orders as the logit does, with NaN below everything.
HELPER unsigned ordinal(float logit) {
  unsigned bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The sum of `amount` over the logits at or above a floor.
template <class Amount>
HELPER double above(const float* logits, int count, unsigned floor, Amount amount) {
  double sum = 0.0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    if (ordinal(logits[i]) >= floor) sum += amount(i);
  }
  return across_block(sum, Plus());
}

// The highest floor that leaves something, and at least `needed`.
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

// `weights` is room for `count` numbers, or null to take the first of the largest logits.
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

  // Each thread totals one run of tokens, so that the first need walk only one run.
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
