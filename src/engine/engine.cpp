#include "engine/engine.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <random>

#include "base/error.h"
#include "base/random.h"
#include "engine/checks.h"
#include "engine/memory_plan.h"
#include "engine/setup.h"
#include "engine/step_loop.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace isobit {
namespace {

SamplingParams recommended_sampling(const GenerationConfig& config) {
  SamplingParams sampling;
  sampling.temperature = config.temperature.value_or(sampling.temperature);
  sampling.top_p = config.top_p.value_or(sampling.top_p);
  sampling.top_k = config.top_k.value_or(sampling.top_k);
  sampling.min_p = config.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = config.repetition_penalty.value_or(sampling.repetition_penalty);
  return sampling;
}

ModelCost cost_of(const WeightCost& weights, const ModelNeeds& needs) {
  return {.weight_bytes = static_cast<double>(weights.common_bytes),
          .expert_bytes = static_cast<double>(weights.expert_bytes),
          .kv_bytes_per_token = static_cast<double>(needs.page_bytes) / kPageTokens,
          .state_bytes = 2 * static_cast<double>(needs.slot_bytes),
          .flops_per_token = 2 * static_cast<double>(weights.active_values),
          .flops_per_key = static_cast<double>(needs.flops_per_key),
          .flops_per_logit_row = 2 * static_cast<double>(weights.head_values),
          .window = needs.window,
          .window_kv_bytes_per_token = static_cast<double>(needs.window_page_bytes) / kPageTokens,
          .window_flops_per_key = static_cast<double>(needs.window_flops_per_key)};
}

// Only requests that ask for their experts log them, so those have prefixes of their own.
std::vector<int32_t> salt_of(const Request& request) {
  std::vector<int32_t> salt(request.cache_salt.begin(), request.cache_salt.end());
  salt.push_back(request.return_routed_experts ? 1 : 0);
  return salt;
}

}  // namespace

struct Engine::Parts {
  EngineInfo info;
  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<ChatTemplate> chat_template;
  std::string why_no_chat = "this model has no chat template; give one with --chat-template, or use plain completions";
  std::optional<GrammarCompiler> grammars;
  std::vector<int32_t> stop_tokens;
  bool processed_logprobs = false;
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
    const std::filesystem::path source =
        options.tokenizer.empty() ? checkpoint.text_source() : find_text_source(options.tokenizer, "main");
    if (!source.empty()) tokenizer = Tokenizer::load(source);
    require(tokenizer || options.tokenizer.empty(), "--tokenizer {} has no tokenizer", options.tokenizer);
    stop_tokens = checkpoint.generation_config().stop_tokens;
    if (!tokenizer) return;
    grammars.emplace(*tokenizer, checkpoint.config().vocab_size);
    // Qwen3.5 ends a turn with a token that only its tokenizer names.
    if (const std::optional<int32_t> eos = tokenizer->eos_id()) stop_tokens.push_back(*eos);
    try {
      chat_template = ChatTemplate::load(source, options.chat_template);
    } catch (const Error& error) {
      if (!options.chat_template.empty()) throw;
      why_no_chat = fmt::format("chat is off until --chat-template replaces the model's template: {}", error.what());
    }
  }

  std::shared_ptr<const Job> make_job(Request request, OutputCallback callback) {
    const SamplingParams& sampling = request.sampling;
    // A request's age counts from when it could run.
    auto grammar = sampling.constraint ? grammars->compile(*sampling.constraint) : nullptr;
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
                                     .priority = request.priority,
                                     .salt = salt_of(request),
                                     .returns_experts = request.return_routed_experts,
                                     .processed_logprobs = processed_logprobs,
                                     .tokenizer = sampling.detokenize ? tokenizer.get() : nullptr,
                                     .grammar = std::move(grammar),
                                     .callback = std::move(callback)});
  }
};

Engine::Engine(const EngineOptions& options) : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  check_options(options);
  parts.backend = make_backend(options);
  const auto checkpoint = Checkpoint::open(checkpoint_source(options));
  const ModelConfig& config = checkpoint->config();
  parts.model = std::make_unique<Model>(*checkpoint, *parts.backend, model_options(options));
  const MemoryPlan plan = plan_memory(options, config, *parts.model, *parts.backend);

  std::future<void> text = std::async(std::launch::async, [&] { parts.load_text(options, *checkpoint); });
  parts.model->load(*checkpoint, plan.step, plan.counts);
  text.get();

  parts.seed = options.seed ? *options.seed : random_bits(std::random_device()(), std::random_device()());
  parts.processed_logprobs = options.logprobs_mode == "processed_logprobs";
  const RoutingShape& routing = parts.model->routing();
  parts.info = {.model_name = options.served_model_name.empty() ? options.model : options.served_model_name,
                .family = config.family,
                .weight_formats = fmt::to_string(fmt::join(parts.model->parameters().formats(), ", ")),
                .dtype = std::string(dtype_name(parse_dtype(options.dtype))),
                .kv_cache_dtype = model_options(options).fp8_cache ? "fp8" : "auto",
                .device = parts.backend->description(),
                .on_gpu = parts.backend->is_asynchronous(),
                .vocab_size = config.vocab_size,
                .max_model_len = plan.step.context,
                .max_num_seqs = plan.scheduler.seats,
                .cache_tokens = int64_t{plan.counts.pages} * kPageTokens,
                .weight_bytes = parts.model->parameters().bytes(),
                .cache_bytes = plan.cache_bytes(),
                .prefix_caching = options.enable_prefix_caching,
                .expert_layers = routing.layers,
                .experts = routing.experts,
                .experts_per_token = routing.top_k,
                .has_tokenizer = parts.tokenizer != nullptr,
                .default_sampling = recommended_sampling(
                    options.generation_config == "auto" ? checkpoint->generation_config() : GenerationConfig{}),
                .notices = plan.notices,
                .cost = cost_of(parts.model->weight_cost(), plan.needs)};
  parts.runner = std::make_unique<Runner>(*parts.backend, *parts.model,
                                          RunnerSettings{.limits = plan.step,
                                                         .counts = plan.counts,
                                                         .vocab_size = config.vocab_size,
                                                         .uses_graphs = !options.enforce_eager});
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

}  // namespace isobit
