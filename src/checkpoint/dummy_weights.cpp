// Random BF16 weights that depend on a tensor's name alone. Matrices are overlapping views of one pool, so a whole
// model costs as much as its largest tensor. A back end that read them in place would enjoy unreal cache hits.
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
#include "checkpoint/weights.h"

namespace isobit {
namespace {

constexpr size_t kViewStarts = 1 << 20;

uint64_t key_of(std::string_view name) {
  uint64_t key = 0;
  for (const unsigned char letter : name) key = random_bits(key, letter);
  return key;
}

// A longer pool starts with the values of a shorter one.
class Pool {
 public:
  Pool(size_t values, double rms) {
    const size_t bytes = round_up(values * sizeof(Bf16), sizeof(uint64_t));
    const size_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    void* data = bytes > memory / 2 ? MAP_FAILED
                                    : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(data != MAP_FAILED, "too little memory for a dummy tensor of {}; use a smaller model", format_bytes(bytes));
    madvise(data, bytes, MADV_HUGEPAGE);
    words_ = {static_cast<uint64_t*>(data), bytes / sizeof(uint64_t)};

    // Four values a word, each with a random sign, a random mantissa and one of four exponents. None is zero, and
    // their RMS is seven times the smallest.
    constexpr uint64_t kEachValue = 0x0001'0001'0001'0001;
    constexpr uint64_t kRandomBits = 0x81FF * kEachValue;
    const uint64_t smallest = Bf16::nearest(static_cast<float>(rms / 7)).bits * kEachValue;
    for (size_t i = 0; i < words_.size(); ++i) words_[i] = (random_bits(0, i) & kRandomBits) + smallest;
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { munmap(words_.data(), words_.size_bytes()); }

  std::span<const std::byte> bytes() const { return std::as_bytes(words_); }

 private:
  std::span<uint64_t> words_;
};

class DummyWeights final : public Weights {
 public:
  explicit DummyWeights(const ModelConfig& config)
      : matrix_rms_(1 / std::sqrt(config.hidden_size)), norms_add_one_(config.family == "qwen3_5") {}

  StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) override {
    const size_t count = stored_bytes(Bf16{}, checked_product(shape, name)) / sizeof(Bf16);
    const auto bytes = shape.size() == 2 ? matrix(name, count) : small_tensor(name, count);
    return {.name = name, .format = Bf16{}, .shape = std::move(shape), .bytes = bytes};
  }

  void release(const StoredTensor& /*tensor*/) override {}

 private:
  struct Range {
    double low;
    double high;
  };

  std::span<const std::byte> matrix(std::string_view name, size_t count) {
    const size_t needed = count + kViewStarts;
    if (pools_.empty() || pools_.back().bytes().size() / sizeof(Bf16) < needed)
      pools_.emplace_back(needed, matrix_rms_);
    return pools_.back().bytes().subspan(key_of(name) % kViewStarts * sizeof(Bf16), count * sizeof(Bf16));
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
        norms_add_one_ ? name.ends_with("linear_attn.norm.weight") : name.ends_with("norm.weight");
    return is_plain_norm ? Range{.low = 0.9, .high = 1.1} : Range{.low = -0.1, .high = 0.1};
  }

  double matrix_rms_;
  bool norms_add_one_;
  std::list<Pool> pools_;  // outgrown pools stay, for the views into them
  std::map<std::pair<std::string, size_t>, std::vector<Bf16>> small_tensors_;
};

}  // namespace

std::unique_ptr<Weights> make_dummy_weights(const ModelConfig& config) {
  return std::make_unique<DummyWeights>(config);
}

}  // namespace isobit
