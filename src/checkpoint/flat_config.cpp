#include "checkpoint/flat_config.h"

#include <nlohmann/json.hpp>

#include "checkpoint/fields.h"

namespace isobit {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";

Json gather_rope(const Json& level, const std::string& where) {
  const Fields fields(level, where);
  Json rope = Json::object();
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (fields.has(key)) rope[key] = level[key];
  }
  for (const char* key : {kRopeKey, "rope_scaling"}) {
    const Fields part = fields.object(key);
    if (part.has("type")) rope["rope_type"] = level[key]["type"];
    if (fields.has(key)) rope.update(level[key]);
    if (part.object(kFull).has("type")) rope["rope_type"] = level[key][kFull]["type"];
    if (part.has(kFull)) rope.update(level[key][kFull]);
  }
  // This key alone is stronger outside than inside.
  constexpr const char* kTrained = "original_max_position_embeddings";
  if (fields.has(kTrained)) rope[kTrained] = level[kTrained];
  return rope;
}

// Scaling that names no layer type leaves windowed layers alone.
void gather_window_rope(const Json& level, const std::string& where, Json& rope) {
  const Fields fields(level, where);
  if (fields.has("rope_local_base_freq")) rope["rope_theta"] = level["rope_local_base_freq"];
  if (!fields.object(kRopeKey).object(kSliding).keys().empty()) rope.update(level[kRopeKey][kSliding]);
}

void apply_overrides(const Json& overrides, Json& flat) {
  const Fields fields(overrides, "--hf-overrides");
  const Json new_rope = gather_rope(overrides, fields.where());
  Json rope = Json::object();
  // A new kind of scaling replaces the old one's settings.
  const bool rescaled = new_rope.contains("rope_type") || fields.is_null("rope_scaling");
  for (const auto& [key, value] : flat[kRopeKey].items()) {
    if (!rescaled || key == "rope_theta" || key == "partial_rotary_factor" || key.starts_with("mrope_")) {
      rope[key] = value;
    }
  }
  rope.update(new_rope);
  Json window_rope = flat[kWindowRopeKey];
  gather_window_rope(overrides, fields.where(), window_rope);

  // The file's list of layers follows the overridden keys that it was made from.
  if (fields.has("full_attention_interval") || fields.has("sliding_window_pattern")) flat.erase("layer_types");
  if (fields.has("num_local_experts")) flat.erase("num_experts");
  const auto types = flat.find("layer_types");
  if (fields.has("num_hidden_layers") && types != flat.end() && types->is_array()) {
    while (!types->empty() && overrides["num_hidden_layers"] < types->size()) types->erase(types->size() - 1);
  }
  flat.update(overrides);
  flat[kRopeKey] = rope;
  flat[kWindowRopeKey] = window_rope;
}

}  // namespace

Json flat_config(const Json& config, const std::string& where, const Json& overrides) {
  const Fields outer(config, where);
  const bool nested = outer.has("text_config");
  Json flat = nested ? config["text_config"] : config;
  const std::string inner = nested ? where + ": text_config" : where;
  Json window_rope = Json::object();
  gather_window_rope(flat, inner, window_rope);
  flat[kWindowRopeKey] = window_rope;
  flat[kRopeKey] = gather_rope(flat, inner);
  // These belong to the whole model, whatever its text part says.
  for (const char* key : {"tie_word_embeddings", "quantization_config"}) {
    if (outer.has(key)) flat[key] = config[key];
  }
  apply_overrides(overrides, flat);
  if (overrides.contains("text_config")) apply_overrides(overrides["text_config"], flat);
  return flat;
}

}  // namespace isobit
