#include "engine/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/built_in_shapes.h"
#include "engine/checks.h"
#include "engine/memory_plan.h"
#include "engine/setup.h"

namespace isobit {
namespace {

// Chooses dummy weights where the real ones would have to be downloaded, and says where the formats come from.
std::string_view choose_source(EngineOptions& options) {
  std::error_code ignored;
  const bool is_local = std::filesystem::exists(options.model, ignored);
  if (!is_local && is_built_in_model(options.model)) {
    options.load_format = "dummy";
    return "built-in shape";
  }
  const bool names_gguf = options.model.find(':') != std::string::npos || options.model.ends_with("-GGUF");
  if (!is_local && !names_gguf) options.load_format = "dummy";
  return options.load_format == "dummy" ? "config" : "headers";
}

Json describe_architecture(const ModelConfig& config) {
  const auto count = [&](LayerKind kind) { return std::ranges::count(config.layers, kind); };
  return {{"family", config.family},
          {"full_attention_layers", count(LayerKind::kAttention)},
          {"windowed_layers", count(LayerKind::kWindowedAttention)},
          {"delta_layers", count(LayerKind::kGatedDelta)},
          {"window", config.window},
          {"hidden_size", config.hidden_size},
          {"heads", config.heads},
          {"kv_heads", config.kv_heads},
          {"head_dim", config.head_dim},
          {"experts", config.mixture.experts},
          {"experts_per_token", config.mixture.top_k},
          {"shared_expert", config.mixture.shared_width > 0},
          {"vocab_size", config.vocab_size},
          {"max_positions", config.max_positions}};
}

struct MatrixGroup {
  int count = 0;
  int64_t values = 0;
  size_t stored_bytes = 0;
  size_t bytes = 0;
};

// One row for each set of formats and kernel.
Json describe_matrices(const Parameters& parameters, const Backend& backend) {
  std::map<std::pair<std::string, std::string>, MatrixGroup> groups;
  for (const Linear& linear : parameters.linears()) {
    const WeightSource& source = linear.source;
    std::set<std::string_view> formats;
    for (const StoredTensor& part : source.parts_of(0)) formats.insert(format_name(part.format));
    const WeightPlan plan = backend.plan(source);
    MatrixGroup& group = groups[{fmt::to_string(fmt::join(formats, "+")), plan.kernel}];
    group.count += static_cast<int>(source.parts.size());
    group.values += int64_t{std::max(source.experts, 1)} * source.rows() * source.inputs();
    group.stored_bytes += stored_bytes(linear);
    group.bytes += plan.bytes;
  }
  Json rows = Json::array();
  for (const auto& [key, group] : groups) {
    rows.push_back({{"format", key.first},
                    {"kernel", key.second},
                    {"count", group.count},
                    {"values", group.values},
                    {"stored_bytes", group.stored_bytes},
                    {"bytes", group.bytes}});
  }
  return rows;
}

Json describe_fit(const EngineOptions& options, const ModelConfig& config, const Model& model, const Backend& backend) {
  try {
    const MemoryPlan plan = plan_memory(options, config, model, backend);
    return {{"problem", nullptr},
            {"max_model_len", plan.step.context},
            {"max_num_seqs", plan.step.spans},
            {"cache_tokens", int64_t{plan.counts.pages} * kPageTokens},
            {"cache_bytes", plan.cache_bytes()},
            {"scratch_bytes", plan.needs.scratch_bytes}};
  } catch (const Error& error) {
    return {{"problem", error.what()}};
  }
}

}  // namespace

Json inspect_model(EngineOptions options) {
  check_options(options);
  const std::string_view source = choose_source(options);
  const auto backend = make_backend(options);
  CheckpointSource files = checkpoint_source(options);
  files.headers_only = true;
  const auto checkpoint = Checkpoint::open(files);
  const Model model(*checkpoint, *backend, model_options(options));

  const Json matrices = describe_matrices(model.parameters(), *backend);
  int64_t parameters = 0;
  for (const Json& row : matrices) parameters += row["values"].get<int64_t>();
  const WeightCost cost = model.weight_cost();
  const ModelNeeds needs = model.needs({.rows = 1, .spans = 1, .context = 1});
  Json report = {{"model", options.model},
                 {"source", source},
                 {"architecture", describe_architecture(checkpoint->config())},
                 {"parameters", parameters},
                 {"active_parameters", cost.active_values + cost.head_values},
                 {"device", backend->description()},
                 {"dtype", options.dtype},
                 {"matrices", matrices},
                 {"memory",
                  {{"weights", model.parameters().bytes()},
                   {"cache_per_token", needs.page_bytes / kPageTokens},
                   {"window_cache_per_token", needs.window_page_bytes / kPageTokens},
                   {"state_per_sequence", needs.slot_bytes}}}};
  report.update(describe_fit(options, checkpoint->config(), model, *backend));
  return report;
}

bool is_built_in_model(std::string_view name) { return built_in_config(name).has_value(); }

}  // namespace isobit
