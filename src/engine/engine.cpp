#include "engine/engine.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <random>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"
#include "base/random.h"
#include "engine/checks.h"
#include "engine/memory_plan.h"
#include "engine/step_loop.h"
#include "models/family.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace isobit {
namespace {

std::unique_ptr<Backend> make_backend(const EngineOptions& options, Dtype dtype) {
  const bool on_gpu = options.device == "cuda" || (options.device == "auto" && !gpu_obstacle());
  return on_gpu ? make_gpu_backend(dtype) : make_cpu_backend(dtype, options.threads.value_or(0));
}

SamplingParams recommended_sampling(const GenerationConfig& config) {
  SamplingParams sampling;
  sampling.temperature = config.temperature.value_or(sampling.temperature);
  sampling.top_p = config.top_p.value_or(sampling.top_p);
  sampling.top_k = config.top_k.value_or(sampling.top_k);
  sampling.min_p = config.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = config.repetition_penalty.value_or(sampling.repetition_penalty);
  return sampling;
}

ModelCost cost_of(const Model& model, const ModelNeeds& needs) {
  const bool tied = &model.head() == &model.embedding();
  const int64_t head_values = int64_t{model.head().source.rows()} * model.head().source.inputs();
  return {
      .weight_bytes = static_cast<double>(model.parameters().bytes() - (tied ? 0 : stored_bytes(model.embedding()))),
      .kv_bytes_per_token = static_cast<double>(needs.page_bytes) / kPageTokens,
      .state_bytes = 2 * static_cast<double>(needs.slot_bytes),
      .flops_per_token = 2 * static_cast<double>(model.parameters().count() - (tied ? 1 : 2) * head_values),
      .flops_per_key = static_cast<double>(needs.flops_per_key),
      .flops_per_logit_row = 2 * static_cast<double>(head_values)};
}

}  // namespace

struct Engine::Parts {
  EngineInfo info;
  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<ChatTemplate> chat_template;
  std::string why_no_chat = "this model has no chat template; give one with --chat-template, or use plain completions";
  std::vector<int32_t> stop_tokens;
  uint64_t seed = 0;
  std::atomic<RequestId> next_id = 0;

  std::unique_ptr<Backend> backend;
  std::unique_ptr<Model> model;
  std::unique_ptr<Runner> runner;
  std::unique_ptr<StepLoop> loop;

  const Tokenizer& require_tokenizer() const {
    require(tokenizer != nullptr, "this model has no tokenizer; send token ids, or start with --tokenizer");
    return *tokenizer;
  }

  void load_text(const EngineOptions& options, const Checkpoint& checkpoint) {
    const std::filesystem::path folder =
        options.tokenizer.empty() ? checkpoint.text_source() : find_text_source(options.tokenizer, "main");
    if (!folder.empty()) tokenizer = Tokenizer::load(folder);
    require(tokenizer || options.tokenizer.empty(), "--tokenizer {} has no tokenizer", options.tokenizer);
    stop_tokens = checkpoint.generation_config().stop_tokens;
    if (!tokenizer) return;
    // Qwen3.5 ends a turn with a token that only its tokenizer names.
    if (const std::optional<int32_t> eos = tokenizer->eos_id()) stop_tokens.push_back(*eos);
    try {
      chat_template = ChatTemplate::load(folder, options.chat_template);
    } catch (const Error& error) {
      if (!options.chat_template.empty()) throw;
      why_no_chat = fmt::format("chat is off until --chat-template replaces the model's template: {}", error.what());
    }
  }

  std::shared_ptr<const Job> make_job(Request request, OutputCallback callback) {
    const SamplingParams& sampling = request.sampling;
    const RequestId id = next_id.fetch_add(sampling.n);
    const int room = info.max_model_len - static_cast<int>(request.prompt.size());
    std::vector<int32_t> stops = sampling.stop_token_ids;
    if (!sampling.ignore_eos) stops.insert(stops.end(), stop_tokens.begin(), stop_tokens.end());
    std::erase_if(stops, [&](int32_t token) { return token < 0 || token >= info.vocab_size; });
    std::ranges::sort(stops);
    stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
    return std::make_shared<Job>(Job{.id = id,
                                     .prompt = std::move(request.prompt),
                                     .sampling = sampling,
                                     .max_new_tokens = std::min(sampling.max_tokens.value_or(room), room),
                                     .seed = sampling.seed ? random_bits(*sampling.seed, 0) : random_bits(~seed, id),
                                     .stop_tokens = std::move(stops),
                                     .tokenizer = sampling.detokenize ? tokenizer.get() : nullptr,
                                     .callback = std::move(callback)});
  }
};

Engine::Engine(const EngineOptions& options) : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  check_options(options);
  const Dtype dtype = parse_dtype(options.dtype);
  parts.backend = make_backend(options, dtype);
  const auto checkpoint = Checkpoint::open({.model = options.model,
                                            .revision = options.revision,
                                            .dummy = options.load_format == "dummy",
                                            .config_overrides = options.hf_overrides,
                                            .check_family = find_family});
  const ModelConfig& config = checkpoint->config();
  parts.model = std::make_unique<Model>(*checkpoint, *parts.backend);
  const MemoryPlan plan = plan_memory(options, config, *parts.model, *parts.backend);

  std::future<void> text = std::async(std::launch::async, [&] { parts.load_text(options, *checkpoint); });
  parts.model->load(*checkpoint, plan.step, plan.scheduler.pages);
  text.get();

  parts.seed = options.seed ? *options.seed : random_bits(std::random_device()(), std::random_device()());
  parts.info = {.model_name = options.served_model_name.empty() ? options.model : options.served_model_name,
                .family = config.family,
                .weight_formats = fmt::to_string(fmt::join(parts.model->parameters().formats(), ", ")),
                .dtype = std::string(dtype_name(dtype)),
                .device = parts.backend->description(),
                .on_gpu = parts.backend->is_asynchronous(),
                .vocab_size = config.vocab_size,
                .max_model_len = plan.step.context,
                .max_num_seqs = plan.scheduler.slots,
                .cache_tokens = int64_t{plan.scheduler.pages} * kPageTokens,
                .weight_bytes = parts.model->parameters().bytes(),
                .cache_bytes = plan.cache_bytes(),
                .has_tokenizer = parts.tokenizer != nullptr,
                .default_sampling = recommended_sampling(
                    options.generation_config == "auto" ? checkpoint->generation_config() : GenerationConfig{}),
                .notices = plan.notices,
                .cost = cost_of(*parts.model, plan.needs)};
  parts.runner = std::make_unique<Runner>(
      *parts.backend, *parts.model,
      RunnerSettings{.limits = plan.step, .vocab_size = config.vocab_size, .uses_graphs = !options.enforce_eager});
  parts.loop = std::make_unique<StepLoop>(*parts.runner, plan.scheduler, parts.backend->is_asynchronous());
}

Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return parts_->info; }

EngineStats Engine::stats() const { return parts_->loop->stats(); }

std::vector<int32_t> Engine::encode(std::string_view text, bool add_special_tokens) const {
  return parts_->require_tokenizer().encode(text, add_special_tokens);
}

std::vector<int32_t> Engine::encode_chat(const Json& variables) const {
  const Tokenizer& tokenizer = parts_->require_tokenizer();
  require(parts_->chat_template != nullptr, "{}", parts_->why_no_chat);
  // The template writes its own BOS.
  return tokenizer.encode(parts_->chat_template->render(variables), /*add_special_tokens=*/false);
}

std::string Engine::decode(std::span<const int32_t> ids) const {
  check_token_ids(ids, "the list to decode", info());
  return parts_->require_tokenizer().decode(ids);
}

std::string Engine::token_bytes(int32_t id) const { return std::string(parts_->require_tokenizer().token_bytes(id)); }

std::vector<RequestId> Engine::submit(std::vector<Request> requests, std::vector<OutputCallback> callbacks) {
  for (const Request& request : requests) check_request(request, info());
  std::vector<std::shared_ptr<const Job>> jobs;
  std::vector<RequestId> ids;
  ids.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    ids.push_back(jobs.emplace_back(parts_->make_job(std::move(requests[i]), std::move(callbacks.at(i))))->id);
  }
  parts_->loop->submit(std::move(jobs));
  return ids;
}

RequestId Engine::submit(Request request, OutputCallback callback) {
  return submit(std::vector{std::move(request)}, {std::move(callback)}).front();
}

void Engine::abort(RequestId id) { parts_->loop->abort(id); }

std::vector<std::string_view> built_in_models() { return built_in_shapes(); }

}  // namespace isobit
