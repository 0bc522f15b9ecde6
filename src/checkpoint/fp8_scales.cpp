#include "checkpoint/fp8_scales.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit {
namespace {

// The length of each of `tiles` that cover `extent`, or 0 if there is no telling.
int tile_length(int64_t extent, int64_t tiles, int configured) {
  if (tiles == ceil_div(extent, configured)) return configured;
  return tiles == 1 ? static_cast<int>(extent) : 0;
}

}  // namespace

Fp8Scales::Fp8Scales(StoredTensor scales, std::span<const int64_t> shape, const Rows& wanted,
                     const QuantizationConfig& config)
    : scales_(std::move(scales)) {
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  std::span<const int64_t> grid = scales_.shape;
  const bool by_expert = shape.size() == 3 && !grid.empty() && grid[0] == shape[0];
  if (by_expert) grid = grid.subspan(1);
  const int64_t grid_rows = grid.empty() ? 1 : grid[0];
  const int64_t grid_columns = grid.size() < 2 ? 1 : grid[1];

  tile_rows_ = grid_rows == rows ? 1 : tile_length(rows, grid_rows, config.tile_rows);
  tile_columns_ = tile_length(columns, grid_columns, config.tile_columns);
  require(tile_rows_ > 0 && tile_columns_ > 0 && grid.size() <= 2 &&
              (by_expert || shape.size() == 2 || grid_rows * grid_columns == 1),
          "{} has the shape {}, which does not fit a tensor of {} in tiles of {} x {}; check quantization_config in "
          "config.json",
          scales_.name, scales_.shape, shape, config.tile_rows, config.tile_columns);
  grid_columns_ = static_cast<int>(grid_columns);
  first_scale_ = by_expert ? wanted.first / rows * grid_rows * grid_columns : 0;
  rows_ = {wanted.first % rows, wanted.count};
  is_part_ = wanted.count < rows;
}

ScaleGrid Fp8Scales::blank_grid() const {
  // A tile may straddle the gate and the up of a fused expert. Smaller ones, with scales repeated, do not.
  const int tile_rows = is_part_ ? static_cast<int>(std::gcd(tile_rows_, rows_.count)) : tile_rows_;
  return {.tile_rows = tile_rows,
          .tile_columns = tile_columns_,
          .columns = grid_columns_,
          .values = std::vector<float>(ceil_div(rows_.count, tile_rows) * grid_columns_, 1)};
}

void Fp8Scales::read(ScaleGrid& grid) const {
  for (int64_t row = 0; row < rows_.count; row += grid.tile_rows) {
    scales_.decode(first_scale_ + (rows_.first + row) / tile_rows_ * grid_columns_,
                   std::span(grid.values).subspan(row / grid.tile_rows * grid_columns_, grid_columns_));
  }
  require(std::ranges::all_of(grid.values, [](float scale) { return std::isfinite(scale); }),
          "{} holds a NaN or an infinity; download or quantize the model again", scales_.name);
}

}  // namespace isobit
