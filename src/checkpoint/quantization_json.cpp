#include "checkpoint/quantization_json.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "formats/format.h"

namespace isobit {
namespace {

constexpr std::string_view kRemedy = "use the model's BF16 or FP8 weights, or a GGUF";

void read_tile(const Fields& fields, const char* key, QuantizationConfig& config) {
  if (!fields.has(key)) return;
  const std::vector<int32_t> tile = fields.integers(key);
  require(tile.size() == 2 && tile[0] > 0 && tile[1] > 0 && tile[1] % ScaleGrid::kColumnStep == 0,
          "{}: {} is {}, but must be two sizes, the second a multiple of {}; {}", fields.where(), key, tile,
          ScaleGrid::kColumnStep, kRemedy);
  config.tile_rows = tile[0];
  config.tile_columns = tile[1];
}

void read_compressed_tensors(const Fields& fields, QuantizationConfig& config) {
  require(fields.object("transform_config").keys().empty(),
          "{}: rotated weights (transform_config) are not supported; {}", fields.where(), kRemedy);
  const Fields groups = fields.object("config_groups");
  for (const std::string& group : groups.keys()) {
    const Fields weights = groups.object(group.c_str()).object("weights");
    if (weights.keys().empty()) continue;
    const std::string type = weights.text("type").value_or("int");
    const int bits = weights.integer("num_bits", 1, 64).value_or(8);
    require(type == "float" && bits == 8, "{}: compressed-tensors with {}-bit {} weights is not supported; {}",
            fields.where(), bits, type, kRemedy);
    read_tile(weights, "block_structure", config);
  }
}

}  // namespace

QuantizationConfig read_quantization(const Fields& fields) {
  if (fields.keys().empty()) return {};
  const std::string method = fields.text("quant_method").value_or("");
  if (method == "gguf") return {.scheme = fields.text("type").value_or("")};
  QuantizationConfig config{.scheme = "FP8"};
  if (method == "compressed-tensors") {
    read_compressed_tensors(fields, config);
  } else {
    require(method == "fp8" || method == "fbgemm_fp8", "{}: the quantization {:?} is not supported; {}", fields.where(),
            method, kRemedy);
    read_tile(fields, "weight_block_size", config);
  }
  return config;
}

}  // namespace isobit
