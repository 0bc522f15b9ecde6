// The scales that a safetensors file holds beside an FP8 matrix: one in all, one for each row, or one for each tile.
#pragma once

#include "checkpoint/config.h"
#include "formats/format.h"

namespace isobit {

class Fp8Scales {
 public:
  // Counted through all the experts of a fused tensor, and within one of them.
  struct Rows {
    int64_t first;
    int64_t count;
  };

  // `shape` is that of the scaled tensor: [rows, columns], or [experts, rows, columns]. Fails if the two do not fit.
  Fp8Scales(StoredTensor scales, std::span<const int64_t> shape, const Rows& wanted, const QuantizationConfig& config);

  // The wanted rows' grid, with every scale 1. Reads no data.
  ScaleGrid blank_grid() const;
  void read(ScaleGrid& grid) const;

 private:
  StoredTensor scales_;
  int64_t first_scale_;  // of the expert
  Rows rows_;            // within the expert
  bool is_part_;         // of it
  int tile_rows_ = 0;
  int tile_columns_ = 0;
  int grid_columns_ = 1;
};

}  // namespace isobit
