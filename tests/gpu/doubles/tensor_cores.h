// The instructions ldmatrix.x4 and mma.m16n8k16, with the fragment layouts of the PTX manual.
#pragma once

struct Load {
  unsigned* fragment;
  const unsigned short* row;
  bool transposed;
};

void emulate_ldmatrix(unsigned* fragment, const unsigned short* row, bool transposed) {
  Load own{fragment, row, transposed};
  with_whole_warp(&own, [](void** all) {
    auto lanes = (Load**)all;
    for (int lane = 0; lane < 32; lane++) check_shared_row(lanes[lane]->row, lane);
    for (int lane = 0; lane < 32; lane++) {
      for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](int row, int col) -> unsigned {
          if (lanes[lane]->transposed) std::swap(row, col);
          return lanes[8 * matrix + row]->row[col];
        };
        int row = lane / 4, col = lane % 4 * 2;
        lanes[lane]->fragment[matrix] = element(row, col) | element(row, col + 1) << 16;
      }
    }
  });
}

struct Product {
  float* sums;
  const unsigned* operands;
  bool is_bf16;
};

void emulate_mma(float* sums, const unsigned* operands, bool is_bf16) {
  Product own{sums, operands, is_bf16};
  with_whole_warp(&own, [](void** all) {
    auto lanes = (Product**)all;
    float a[16][16], b[16][8], c[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
      int group = lane / 4, pair = lane % 4 * 2;
      for (int i = 0; i < 12; i++) {
        unsigned short bits = lanes[lane]->operands[i / 2] >> i % 2 * 16;
        float value = lanes[0]->is_bf16 ? __uint_as_float((unsigned)bits << 16)
                                        : (float)__builtin_bit_cast(_Float16, bits);
        if (i < 8)
          a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = value;
        else
          b[pair + i % 2 + (i - 8) / 2 * 8][group] = value;
      }
    }
    for (int row = 0; row < 16; row++)
      for (int k = 0; k < 16; k++)
        for (int col = 0; col < 8; col++) c[row][col] += a[row][k] * b[k][col];
    // A test can give one GPU tensor cores that get one element of each product wrong.
    static const bool is_bad = fake::setting("DOUBLE_BAD_TENSOR_CORES", -1) == fake::current_gpu();
    if (is_bad) c[0][5] *= 1.5f;
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0; i < 4; i++) lanes[lane]->sums[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  });
}
