// GGUF's tensors under transformers' names, and in the order that they had before llama.cpp's converter.
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "checkpoint/gguf/gguf_model.h"
#include "checkpoint/weights.h"

namespace isobit {
namespace {

enum class Change : uint8_t {
  kNone,
  kRopePairs,   // in Llama, rows that turn together are neighbours
  kValueHeads,  // the last rows are value heads: each key head's first, then each one's second
  kValueGates,  // the same, with one row for a head
  kDecay,       // the same again, and holds -exp(A_log)
};

struct Name {
  std::string_view in_transformers;
  std::string_view in_gguf;
  Change change = Change::kNone;
};

// '#' stands for a layer's number, and then for an expert's.
constexpr Name kNames[] = {
    {"embed_tokens.weight", "token_embd.weight"},
    {"norm.weight", "output_norm.weight"},
    {"lm_head.weight", "output.weight"},
    {"layers.#.input_layernorm.weight", "blk.#.attn_norm.weight"},
    {"layers.#.post_attention_layernorm.weight", "blk.#.post_attention_norm.weight"},
    {"layers.#.pre_feedforward_layernorm.weight", "blk.#.ffn_norm.weight"},
    {"layers.#.post_feedforward_layernorm.weight", "blk.#.post_ffw_norm.weight"},
    {"layers.#.self_attn.q_proj.weight", "blk.#.attn_q.weight", Change::kRopePairs},
    {"layers.#.self_attn.q_proj.bias", "blk.#.attn_q.bias", Change::kRopePairs},
    {"layers.#.self_attn.k_proj.weight", "blk.#.attn_k.weight", Change::kRopePairs},
    {"layers.#.self_attn.k_proj.bias", "blk.#.attn_k.bias", Change::kRopePairs},
    {"layers.#.self_attn.v_proj.weight", "blk.#.attn_v.weight"},
    {"layers.#.self_attn.v_proj.bias", "blk.#.attn_v.bias"},
    {"layers.#.self_attn.o_proj.weight", "blk.#.attn_output.weight"},
    {"layers.#.self_attn.o_proj.bias", "blk.#.attn_output.bias"},
    {"layers.#.self_attn.q_norm.weight", "blk.#.attn_q_norm.weight"},
    {"layers.#.self_attn.k_norm.weight", "blk.#.attn_k_norm.weight"},
    {"layers.#.linear_attn.in_proj_qkv.weight", "blk.#.attn_qkv.weight", Change::kValueHeads},
    {"layers.#.linear_attn.in_proj_z.weight", "blk.#.attn_gate.weight", Change::kValueHeads},
    {"layers.#.linear_attn.in_proj_b.weight", "blk.#.ssm_beta.weight", Change::kValueGates},
    {"layers.#.linear_attn.in_proj_a.weight", "blk.#.ssm_alpha.weight", Change::kValueGates},
    {"layers.#.linear_attn.conv1d.weight", "blk.#.ssm_conv1d.weight", Change::kValueHeads},
    {"layers.#.linear_attn.A_log", "blk.#.ssm_a", Change::kDecay},
    {"layers.#.linear_attn.dt_bias", "blk.#.ssm_dt.bias", Change::kValueGates},
    {"layers.#.linear_attn.norm.weight", "blk.#.ssm_norm.weight"},
    {"layers.#.linear_attn.out_proj.weight", "blk.#.ssm_out.weight"},  // see DeltaConfig::tiled_output
    {"layers.#.mlp.gate_proj.weight", "blk.#.ffn_gate.weight"},
    {"layers.#.mlp.up_proj.weight", "blk.#.ffn_up.weight"},
    {"layers.#.mlp.down_proj.weight", "blk.#.ffn_down.weight"},
    {"layers.#.mlp.gate.weight", "blk.#.ffn_gate_inp.weight"},
    {"layers.#.mlp.experts.#.gate_proj.weight", "blk.#.ffn_gate_exps.weight"},
    {"layers.#.mlp.experts.#.up_proj.weight", "blk.#.ffn_up_exps.weight"},
    {"layers.#.mlp.experts.#.down_proj.weight", "blk.#.ffn_down_exps.weight"},
    {"layers.#.mlp.shared_expert.gate_proj.weight", "blk.#.ffn_gate_shexp.weight"},
    {"layers.#.mlp.shared_expert.up_proj.weight", "blk.#.ffn_up_shexp.weight"},
    {"layers.#.mlp.shared_expert.down_proj.weight", "blk.#.ffn_down_shexp.weight"},
    {"layers.#.mlp.shared_expert_gate.weight", "blk.#.ffn_gate_inp_shexp.weight"},
};
// The converter can put each expert's gate and up into one matrix.
constexpr std::string_view kFusedExperts = "blk.#.ffn_gate_up_exps.weight";

// A name with '#' in place of each part that is a number.
struct Pattern {
  std::string text;
  std::vector<size_t> numbers;

  explicit Pattern(std::string_view name) {
    for (const char* at = name.begin(); at != name.end();) {
      size_t number = 0;
      const auto [end, error] = std::from_chars(at, name.end(), number);
      const bool is_number = text.ends_with('.') && error == std::errc();
      if (is_number) numbers.push_back(number);
      text += is_number ? '#' : *at;
      at = is_number ? end : at + 1;
    }
  }

  std::string fill(std::string_view other) const {
    std::string name(other);
    return numbers.empty() ? name : name.replace(name.find('#'), 1, std::to_string(numbers[0]));
  }
};

// The converter drops dimensions of one.
bool same_shape(std::vector<int64_t> left, std::vector<int64_t> right) {
  const bool same_rows = left.back() == right.back();
  std::erase(left, 1);
  std::erase(right, 1);
  return same_rows && left == right;
}

class GgufWeights final : public Weights {
 public:
  GgufWeights(std::unique_ptr<GgufModel> model, ModelConfig config)
      : model_(std::move(model)),
        config_(std::move(config)),
        experts_(model_->metadata().count(fmt::format("{}.expert_count", model_->architecture())).value_or(0)) {
    for (const auto& [name, tensor] : model_->tensors()) refuse_if_unknown(name);
  }

  StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) override {
    const Pattern pattern(name);
    const bool is_expert = pattern.numbers.size() == 2;
    StoredTensor tensor = is_expert ? expert(pattern, shape) : stored(pattern.fill(name_of(pattern).in_gguf), shape);
    tensor.name = name;
    tensor.shape = std::move(shape);
    return tensor;
  }

  void read(StoredTensor& tensor) override {
    const Change change = change_of(tensor.name);
    if (change == Change::kNone) return;
    tensor = this->tensor(tensor.name, tensor.shape);
    const auto [copy, is_new] = copies_.try_emplace(tensor.name);
    const bool is_vector = tensor.shape.size() == 1;
    if (is_new)
      copy->second = is_vector ? restore_vector(tensor, change) : restore_rows(tensor.bytes, tensor.shape[0], change);
    MappedFile::evict(tensor.bytes);
    tensor.bytes = copy->second;
    if (is_vector) tensor.format = F32{};
  }

  void release(const StoredTensor& tensor) override {
    if (change_of(tensor.name) == Change::kNone) MappedFile::evict(tensor.bytes);
    copies_.erase(tensor.name);
  }

 private:
  // To ignore a tensor would be to run some other model. Layers that are cut off, or predict further tokens, may go.
  void refuse_if_unknown(const std::string& name) const {
    const Pattern pattern(name);
    const bool is_spare =
        name.starts_with("blk.") && !pattern.numbers.empty() && pattern.numbers[0] >= config_.layers.size();
    const bool is_known = std::ranges::count(kNames, pattern.text, &Name::in_gguf) > 0 ||
                          pattern.text == kFusedExperts || name == "rope_freqs.weight";
    require(is_spare || is_known, "{}: the tensor {:?} is not supported; choose a file from llama.cpp's own converter",
            model_->path(), excerpt(name));
  }

  Name name_of(const Pattern& pattern) const {
    const Name* name = std::ranges::find(kNames, pattern.text, &Name::in_transformers);
    require(name != std::end(kNames), "{}: GGUF has no tensor for {}", model_->path(), pattern.text);
    const bool keeps_name = config_.family == "gemma3" || config_.family.starts_with("qwen3_5");
    const bool is_renamed = name->in_gguf == "blk.#.post_attention_norm.weight" && !keeps_name;
    return is_renamed ? Name{name->in_transformers, "blk.#.ffn_norm.weight"} : *name;
  }

  Change change_of(const std::string& name) const {
    const Change change = name_of(Pattern(name)).change;
    return change == Change::kRopePairs && config_.family != "llama" ? Change::kNone : change;
  }

  const StoredTensor& stored(const std::string& name, const std::vector<int64_t>& shape) const {
    const StoredTensor& tensor = model_->tensor(name);
    require(same_shape(tensor.shape, shape), "{}: {} has the shape {}, but the metadata calls for {}", model_->path(),
            name, tensor.shape, shape);
    return tensor;
  }

  StoredTensor expert(const Pattern& pattern, const std::vector<int64_t>& shape) const {
    const std::string_view separate = name_of(pattern).in_gguf;
    const bool is_up = separate.find("_up_") != std::string_view::npos;
    const bool is_down = separate.find("_down_") != std::string_view::npos;
    const bool is_fused = !is_down && model_->tensors().contains(pattern.fill(kFusedExperts));
    const int per_expert = is_fused ? 2 : 1;
    require(pattern.numbers[1] < static_cast<size_t>(experts_), "{} has only {} experts", model_->path(), experts_);
    StoredTensor tensor =
        stored(pattern.fill(is_fused ? kFusedExperts : separate), {experts_, per_expert * shape[0], shape[1]});
    const size_t size = tensor.bytes.size() / experts_ / per_expert;
    tensor.bytes = tensor.bytes.subspan((pattern.numbers[1] * per_expert + (is_fused && is_up)) * size, size);
    return tensor;
  }

  // Where the file has the row that transformers numbers `row`.
  int64_t stored_row(int64_t row, int64_t rows, Change change) const {
    if (change == Change::kRopePairs) {
      const int64_t dim = row % config_.head_dim;
      const int pairs = config_.head_dim / 2;
      return row - dim + dim % pairs * 2 + dim / pairs;
    }
    const DeltaConfig& delta = config_.delta;
    const int64_t head_rows = change == Change::kValueHeads ? delta.value_dim : 1;
    const int64_t first = rows - delta.value_heads * head_rows;
    if (row < first) return row;
    const int64_t head = (row - first) / head_rows;
    const int per_key = delta.value_heads / delta.key_heads;
    return row + (head % per_key * delta.key_heads + head / per_key - head) * head_rows;
  }

  std::vector<std::byte> restore_rows(std::span<const std::byte> bytes, int64_t rows, Change change) const {
    const size_t row_bytes = bytes.size() / rows;
    std::vector<std::byte> restored;
    restored.reserve(bytes.size());
    for (int64_t row = 0; row < rows; ++row) {
      const auto source = bytes.subspan(stored_row(row, rows, change) * row_bytes, row_bytes);
      restored.insert(restored.end(), source.begin(), source.end());
    }
    return restored;
  }

  std::vector<std::byte> restore_vector(const StoredTensor& tensor, Change change) const {
    std::vector<float> values = tensor.decode();
    for (float& value : values) {
      if (change != Change::kDecay) continue;
      if (!(value <= 0)) model_->metadata().fail_damaged("ssm_a must be negative");
      value = std::log(-value);
    }
    return restore_rows(std::as_bytes(std::span(values)), std::ssize(values), change);
  }

  std::unique_ptr<GgufModel> model_;
  ModelConfig config_;
  int experts_;
  std::map<std::string, std::vector<std::byte>> copies_;  // of the changed tensors, from read() to release()
};

}  // namespace

std::unique_ptr<Weights> open_gguf_weights(std::unique_ptr<GgufModel> model, const ModelConfig& config) {
  return std::make_unique<GgufWeights>(std::move(model), config);
}

}  // namespace isobit
