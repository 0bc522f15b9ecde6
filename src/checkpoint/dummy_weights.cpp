// Random weights that depend on a tensor's name alone. Matrices are overlapping views of one pool for each format, so a
// whole model costs as much as its largest tensors. A back end that read them in place would enjoy unreal cache hits.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <list>
#include <map>
#include <span>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"
#include "checkpoint/dummy_formats.h"
#include "checkpoint/weights.h"
#include "formats/random_blocks.h"

namespace isobit {
namespace {

constexpr size_t kSpareValues = 1 << 20;  // a view starts at any block among them

uint64_t key_of(std::string_view name) {
  uint64_t key = 0;
  for (const unsigned char letter : name) key = random_bits(key, letter);
  return key;
}

// A longer pool starts with the blocks of a shorter one. It takes no memory until it is filled.
class Pool {
 public:
  explicit Pool(size_t bytes) {
    const size_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    void* data = bytes > memory / 2 ? MAP_FAILED
                                    : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(data != MAP_FAILED, "too little memory for a dummy tensor of {}; use a smaller model", format_bytes(bytes));
    madvise(data, bytes, MADV_HUGEPAGE);
    bytes_ = {static_cast<std::byte*>(data), bytes};
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { munmap(bytes_.data(), bytes_.size()); }

  std::span<const std::byte> bytes() const { return bytes_; }

  void fill(const Format& format, double rms) {
    if (!std::exchange(is_filled_, true)) fill_random_blocks(format, rms, 0, bytes_);
  }

 private:
  std::span<std::byte> bytes_;
  bool is_filled_ = false;
};

class DummyWeights final : public Weights {
 public:
  explicit DummyWeights(ModelConfig config) : config_(std::move(config)) {}

  StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) override {
    StoredTensor tensor{.name = name, .format = Bf16{}, .shape = std::move(shape)};
    if (tensor.shape.size() != 2) {
      tensor.bytes = small_tensor(name, checked_product(tensor.shape, name));
      return tensor;
    }
    tensor.format = dummy_format(config_, name, tensor.shape[1]);
    point_at_pool(tensor);
    if (std::holds_alternative<Fp8>(tensor.format)) tensor.scales = random_scales(tensor);
    return tensor;
  }

  // Moves to the largest pool, so that those it outgrew are never filled.
  void read(StoredTensor& tensor) override {
    if (tensor.shape.size() == 2) point_at_pool(tensor).fill(tensor.format, rms_of(tensor.name));
  }

  void release(const StoredTensor& /*tensor*/) override {}

 private:
  struct Range {
    double low;
    double high;
  };

  double rms_of(std::string_view name) const {
    // Random layers draw all tokens towards one vector, and so to the same few experts. A large embedding keeps them
    // apart, and the routing near uniform.
    const bool is_large = config_.mixture.experts > 0 && !config_.tied_embeddings && name == "embed_tokens.weight";
    return is_large ? 8 : 1 / std::sqrt(config_.hidden_size);
  }

  Pool& point_at_pool(StoredTensor& matrix) {
    const Format& format = matrix.format;
    const size_t bytes = stored_bytes(format, checked_product(matrix.shape, matrix.name));
    const size_t needed = bytes + stored_bytes(format, kSpareValues);
    std::list<Pool>& pools = pools_[{format.index(), rms_of(matrix.name)}];
    if (pools.empty() || pools.back().bytes().size() < needed) pools.emplace_back(needed);
    const size_t start = stored_bytes(format, static_cast<int64_t>(key_of(matrix.name) % kSpareValues));
    matrix.bytes = pools.back().bytes().subspan(start, bytes);
    return pools.back();
  }

  ScaleGrid random_scales(const StoredTensor& matrix) const {
    const QuantizationConfig& tiles = config_.quantization;
    ScaleGrid grid{.tile_rows = tiles.tile_rows,
                   .tile_columns = tiles.tile_columns,
                   .columns = static_cast<int>(ceil_div(matrix.shape[1], tiles.tile_columns))};
    grid.values.resize(ceil_div(matrix.shape[0], grid.tile_rows) * grid.columns);
    const uint64_t key = key_of(matrix.name);
    const double usual = rms_of(matrix.name) / kRandomFp8Rms;
    for (size_t i = 0; i < grid.values.size(); ++i) {
      grid.values[i] = static_cast<float>(usual * (0.75 + to_uniform(random_bits(key, i)) / 2));
    }
    return grid;
  }

  std::span<const std::byte> small_tensor(const std::string& name, size_t count) {
    std::vector<Bf16>& values = small_tensors_[{name, count}];
    const uint64_t key = key_of(name);
    const auto [low, high] = range_of(name);
    for (size_t i = values.size(); i < count; ++i) {
      values.push_back(Bf16::nearest(static_cast<float>(std::lerp(low, high, to_uniform(random_bits(key, i))))));
    }
    return std::as_bytes(std::span(values));
  }

  Range range_of(std::string_view name) const {
    // Together these two give the delta rule's heads memories of a few tokens to a thousand.
    if (name.ends_with("A_log")) return {.low = 0.01, .high = 2};
    if (name.ends_with("dt_bias")) return {.low = -7, .high = -3};
    if (name.ends_with("conv1d.weight")) return {.low = -0.8, .high = 0.8};
    const bool is_plain_norm =
        config_.norm_offset != 0 ? name.ends_with("linear_attn.norm.weight") : name.ends_with("norm.weight");
    return is_plain_norm ? Range{.low = 0.9, .high = 1.1} : Range{.low = -0.1, .high = 0.1};
  }

  ModelConfig config_;
  // By format and RMS. Outgrown pools stay, for the views into them.
  std::map<std::pair<size_t, double>, std::list<Pool>> pools_;
  std::map<std::pair<std::string, size_t>, std::vector<Bf16>> small_tensors_;
};

}  // namespace

std::unique_ptr<Weights> make_dummy_weights(const ModelConfig& config) {
  return std::make_unique<DummyWeights>(config);
}

}  // namespace isobit
