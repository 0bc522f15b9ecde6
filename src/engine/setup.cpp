#include "engine/setup.h"

#include <nlohmann/json.hpp>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"
#include "engine/checks.h"
#include "models/family.h"

namespace isobit {
namespace {

Json parse_object(const std::string& text, std::string_view flag) {
  Json object = parse_json(text, flag);
  require(object.is_object(), "{} must be a JSON object", flag);
  return object;
}

std::string config_overrides(const EngineOptions& options) {
  if (options.rope_scaling.empty()) return options.hf_overrides;
  Json overrides = options.hf_overrides.empty() ? Json::object() : parse_object(options.hf_overrides, "--hf-overrides");
  overrides["rope_scaling"] = parse_object(options.rope_scaling, "--rope-scaling");
  return overrides.dump();
}

}  // namespace

std::unique_ptr<Backend> make_backend(const EngineOptions& options) {
  const Dtype dtype = parse_dtype(options.dtype);
  const bool on_gpu = options.device == "cuda" || (options.device == "auto" && !gpu_obstacle());
  return on_gpu ? make_gpu_backend(dtype) : make_cpu_backend(dtype, options.threads.value_or(0));
}

CheckpointSource checkpoint_source(const EngineOptions& options) {
  return {.model = options.model,
          .revision = options.revision,
          .dummy = options.load_format == "dummy",
          .config_overrides = config_overrides(options),
          .check_family = find_family};
}

ModelOptions model_options(const EngineOptions& options) { return {.fp8_cache = options.kv_cache_dtype != "auto"}; }

}  // namespace isobit
