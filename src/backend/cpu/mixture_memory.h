// The workspace of a mixture of experts. A pair is a row and one expert that it chose; pairs are sorted by expert.
#pragma once

#include "backend/cpu/kernels.h"

namespace isobit::cpu {

struct MixtureMemory {
  float* shares;     // [row][rank]
  int32_t* pair_of;  // [row][rank]
  int32_t* row_of;   // [pair]
  RowBlock* blocks;  // at most one for each pair
  std::byte* wide;   // the pairs' inputs, and later their outputs
  std::byte* hidden;
  size_t bytes = 0;

  MixtureMemory(const MixtureShape& shape, int rows, std::byte* workspace) {
    const int pairs = rows * shape.top_k;
    const auto take = [&]<typename T>(T*& part, size_t count) {
      part = workspace != nullptr ? reinterpret_cast<T*>(workspace + bytes) : nullptr;
      bytes += round_up(sizeof(T) * count, kAlignment);
    };
    take(shares, pairs);
    take(pair_of, pairs);
    take(row_of, pairs);
    take(blocks, pairs);
    take(wide, operand_bytes(pairs, shape.hidden));
    take(hidden, operand_bytes(pairs, shape.width));
  }
};

}  // namespace isobit::cpu
