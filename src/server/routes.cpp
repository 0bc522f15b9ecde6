#include "server/routes.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/openai.h"
#include "server/request_fields.h"

namespace isobit {
namespace {

using ExchangePtr = std::shared_ptr<Exchange>;

Json list_models(const EngineInfo& info, int64_t started) {
  const Json model = {{"id", info.model_name},
                      {"object", "model"},
                      {"created", started},
                      {"owned_by", "isobit"},
                      {"max_model_len", info.max_model_len}};
  return {{"object", "list"}, {"data", Json::array({model})}};
}

Json check_health(const Engine& engine) {
  if (!engine.stats().healthy) throw HttpError(503, "the device has failed; restart the server");
  return {{"status", "ok"}};
}

Json describe_server(const Engine& engine) {
  const EngineStats stats = engine.stats();
  Json result = describe_engine(engine.info());
  result.update({{"running", stats.running},
                 {"waiting", stats.waiting},
                 {"cache_usage", stats.cache_usage},
                 {"steps", stats.steps},
                 {"graph_replays", stats.graph_replays},
                 {"preemptions", stats.preemptions},
                 {"prompt_tokens", stats.prompt_tokens},
                 {"cached_tokens", stats.cached_tokens},
                 {"generated_tokens", stats.generated_tokens},
                 {"computed_tokens", stats.computed_tokens},
                 {"healthy", stats.healthy}});
  return result;
}

Json tokenize(const Engine& engine, const Json& template_defaults, const RequestFields& body) {
  const std::vector<int32_t> ids =
      body.find("messages")
          ? openai::encode_messages(engine, template_defaults, body)
          : engine.encode(body.required<std::string>("prompt"), body.get<bool>("add_special_tokens").value_or(true));
  return {{"count", ids.size()}, {"max_model_len", engine.info().max_model_len}, {"tokens", ids}};
}

Json detokenize(const Engine& engine, const RequestFields& body) {
  return {{"prompt", engine.decode(body.required<std::vector<int32_t>>("tokens"))}};
}

void answer(const ExchangePtr& exchange, const Json& body) { exchange->respond({.body = to_text(body)}); }

}  // namespace

Json parse_template_defaults(std::string_view text) {
  const std::string flag = "--default-chat-template-kwargs";
  return RequestFields(parse_json(text, flag), flag).json();
}

Json describe_engine(const EngineInfo& info) {
  const SamplingParams& sampling = info.default_sampling;
  return {{"version", ISOBIT_VERSION},
          {"model_name", info.model_name},
          {"family", info.family},
          {"weight_formats", info.weight_formats},
          {"dtype", info.dtype},
          {"kv_cache_dtype", info.kv_cache_dtype},
          {"device", info.device},
          {"vocab_size", info.vocab_size},
          {"max_model_len", info.max_model_len},
          {"max_num_seqs", info.max_num_seqs},
          {"cache_tokens", info.cache_tokens},
          {"weight_bytes", info.weight_bytes},
          {"cache_bytes", info.cache_bytes},
          {"prefix_caching", info.prefix_caching},
          {"has_tokenizer", info.has_tokenizer},
          {"default_sampling",
           {{"temperature", sampling.temperature},
            {"top_p", sampling.top_p},
            {"top_k", sampling.top_k},
            {"min_p", sampling.min_p},
            {"repetition_penalty", sampling.repetition_penalty}}}};
}

Service make_service(Engine& engine, const Json& template_defaults, AccessPolicy access) {
  // These stay on the I/O thread, so that busy workers cannot delay a health check.
  const auto get = [](std::string_view path, std::function<Json()> make) {
    return Route{"GET", path, Thread::kIo, [make = std::move(make)](const HttpRequest&, const ExchangePtr& exchange) {
                   answer(exchange, make());
                 }};
  };
  const auto post = [&engine](std::string_view path,
                              std::function<void(const RequestFields&, const ExchangePtr&)> handle) {
    return Route{"POST", path, Thread::kWorker,
                 [&engine, handle = std::move(handle)](const HttpRequest& request, const ExchangePtr& exchange) {
                   const Json json = parse_json(request.body, "the request's body");
                   const RequestFields body(json);
                   openai::check_servable(engine, body);
                   handle(body, exchange);
                 }};
  };
  std::vector<Route> routes = {
      post("/v1/completions", [&engine](auto& body, auto& exchange) { openai::complete(engine, body, exchange); }),
      post("/v1/chat/completions",
           [&engine, template_defaults](auto& body, auto& exchange) {
             openai::chat(engine, template_defaults, body, exchange);
           }),
      post("/tokenize",
           [&engine, template_defaults](auto& body, auto& exchange) {
             answer(exchange, tokenize(engine, template_defaults, body));
           }),
      post("/detokenize", [&engine](auto& body, auto& exchange) { answer(exchange, detokenize(engine, body)); }),
      get("/v1/models", [&engine, started = std::time(nullptr)] { return list_models(engine.info(), started); }),
      get("/health", [&engine] { return check_health(engine); }),
      get("/version", [] { return Json{{"version", ISOBIT_VERSION}}; }),
      get("/server_info", [&engine] { return describe_server(engine); }),
  };
  return {.routes = std::move(routes), .error_shape = openai::error_body, .screen = std::move(access)};
}

}  // namespace isobit
