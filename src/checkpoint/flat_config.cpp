#include "checkpoint/flat_config.h"

#include <nlohmann/json.hpp>

#include "checkpoint/fields.h"

namespace isobit {
namespace {

constexpr const char* kRope = "rope_parameters";

Json gather_rope(const Json& level, const std::string& where) {
  const Fields fields(level, where);
  Json rope = Json::object();
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (fields.has(key)) rope[key] = level[key];
  }
  for (const char* key : {kRope, "rope_scaling"}) {
    const Fields part = fields.object(key);
    if (part.has("type")) rope["rope_type"] = level[key]["type"];
    if (fields.has(key)) rope.update(level[key]);
  }
  // This key alone is stronger outside than inside.
  constexpr const char* kTrained = "original_max_position_embeddings";
  if (fields.has(kTrained)) rope[kTrained] = level[kTrained];
  return rope;
}

void apply_overrides(const Json& overrides, Json& flat) {
  const Fields fields(overrides, "--hf-overrides");
  const Json new_rope = gather_rope(overrides, fields.where());
  Json rope = Json::object();
  // A new kind of scaling replaces the old one's settings.
  const bool rescaled = new_rope.contains("rope_type") || fields.is_null("rope_scaling");
  for (const auto& [key, value] : flat[kRope].items()) {
    if (!rescaled || key == "rope_theta" || key == "partial_rotary_factor" || key.starts_with("mrope_")) {
      rope[key] = value;
    }
  }
  rope.update(new_rope);

  // The file's list of layers follows the overridden keys that it was made from.
  if (fields.has("full_attention_interval")) flat.erase("layer_types");
  const auto types = flat.find("layer_types");
  if (fields.has("num_hidden_layers") && types != flat.end() && types->is_array()) {
    while (!types->empty() && overrides["num_hidden_layers"] < types->size()) types->erase(types->size() - 1);
  }
  flat.update(overrides);
  flat[kRope] = rope;
}

}  // namespace

Json flat_config(const Json& config, const std::string& where, const Json& overrides) {
  const Fields outer(config, where);
  const bool nested = outer.has("text_config");
  Json flat = nested ? config["text_config"] : config;
  flat[kRope] = gather_rope(flat, nested ? where + ": text_config" : where);
  // These belong to the whole model, whatever its text part says.
  for (const char* key : {"tie_word_embeddings", "quantization_config"}) {
    if (outer.has(key)) flat[key] = config[key];
  }
  apply_overrides(overrides, flat);
  if (overrides.contains("text_config")) apply_overrides(overrides["text_config"], flat);
  return flat;
}

}  // namespace isobit
