#include "server/routes.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/page/page.h"
#include "server/protocols.h"
#include "server/sampling_fields.h"
#include "server/wording.h"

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

Json describe_model(const EngineInfo& info, const std::string& path) {
  return {{"model_path", path},        {"served_model_name", info.model_name},
          {"model_type", info.family}, {"max_model_len", info.max_model_len},
          {"is_generation", true},     {"has_image_understanding", false}};
}

Json tokenize(const Engine& engine, const Prompter& prompter, const RequestFields& body) {
  const std::vector<int32_t> ids = body.find("messages")
                                       ? prompter.encode(openai::read_conversation(body))
                                       : encode_prompt(engine, body.required<std::string>("prompt"),
                                                       body.get<bool>("add_special_tokens").value_or(true));
  Json result = {{"count", ids.size()}, {"max_model_len", engine.info().max_model_len}, {"tokens", ids}};
  if (body.get<bool>("return_token_strs").value_or(false)) {
    Json& names = result["token_strs"] = Json::array();
    for (const int32_t id : ids) names.push_back(token_name(engine, id));
  }
  return result;
}

Json detokenize(const Engine& engine, const RequestFields& body) {
  return {{"prompt", engine.decode(body.required<std::vector<int32_t>>("tokens"))}};
}

// These stay on the I/O thread, so that busy workers cannot delay a health check.
Route get(std::string_view path, std::function<HttpResponse()> make) {
  return {"GET", path, Thread::kIo,
          [make = std::move(make)](const HttpRequest&, const ExchangePtr& exchange) { exchange->respond(make()); }};
}

Route get_json(std::string_view path, std::function<Json()> make) {
  return get(path, [make = std::move(make)] { return HttpResponse{.body = to_text(make())}; });
}

Route without_key(Route route) {
  route.needs_key = false;
  return route;
}

HttpResponse page_response(const PageFile& file) {
  return {.body = std::string(file.body),
          .content_type = file.content_type,
          .headers = {{"Cache-Control", "no-cache"},
                      {"Content-Security-Policy", std::string(kPagePolicy)},
                      {"X-Content-Type-Options", "nosniff"}}};
}

Route post(const Engine& engine, std::string_view path, ErrorShape error_shape,
           std::function<void(const RequestFields&, const ExchangePtr&)> handle) {
  auto read = [&engine, handle = std::move(handle)](const HttpRequest& request, const ExchangePtr& exchange) {
    const Json json = parse_json(request.body, "the request's body");
    const RequestFields body(json);
    check_servable(engine, body);
    handle(body, exchange);
  };
  return {"POST", path, Thread::kWorker, std::move(read), error_shape};
}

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

Service make_service(Engine& engine, const Prompter& prompter, const std::string& model_path, AccessPolicy access) {
  // The routes own it, because it must outlive the engine's last callback.
  const auto metrics = std::make_shared<Metrics>();
  const auto generating = [&](std::string_view path, ErrorShape shape,
                              std::function<Order(const RequestFields&)> read) {
    return post(engine, path, shape, [&engine, metrics, read = std::move(read)](auto& body, auto& exchange) {
      generate(engine, *metrics, read(body), is_streamed(body), exchange);
    });
  };
  const auto answering = [&](std::string_view path, ErrorShape shape, std::function<Json(const RequestFields&)> make) {
    return post(engine, path, shape, [make = std::move(make)](auto& body, auto& exchange) {
      exchange->respond({.body = to_text(make(body))});
    });
  };
  const auto count_tokens = [&](const RequestFields& body) {
    return Json{{"input_tokens", prompter.encode(anthropic::read_conversation(body)).size()}};
  };
  const auto server_info = [&] { return describe_server(engine); };
  const auto model_info = [&engine, model_path] { return describe_model(engine.info(), model_path); };
  const auto scrape = [&engine, metrics] {
    return HttpResponse{.body = metrics->to_text(engine.info(), engine.stats()),
                        .content_type = "text/plain; version=0.0.4; charset=utf-8"};
  };
  std::vector<Route> routes = {
      generating("/v1/completions", openai::error_body, [&](auto& body) { return openai::complete(engine, body); }),
      generating("/v1/chat/completions", openai::error_body,
                 [&](auto& body) { return openai::chat(engine, prompter, body); }),
      generating("/v1/responses", openai::error_body,
                 [&](auto& body) { return openai::respond(engine, prompter, body); }),
      generating("/v1/messages", anthropic::error_body,
                 [&](auto& body) { return anthropic::create_message(engine, prompter, body); }),
      generating("/generate", sglang::error_body, [&](auto& body) { return sglang::generate(engine, body); }),
      answering("/v1/messages/count_tokens", anthropic::error_body, count_tokens),
      answering("/tokenize", openai::error_body, [&](auto& body) { return tokenize(engine, prompter, body); }),
      answering("/detokenize", openai::error_body, [&](auto& body) { return detokenize(engine, body); }),
      get_json("/v1/models", [&engine, started = std::time(nullptr)] { return list_models(engine.info(), started); }),
      get_json("/version", [] { return Json{{"version", ISOBIT_VERSION}}; }),
      get_json("/server_info", server_info),
      get_json("/get_server_info", server_info),
      get_json("/model_info", model_info),
      get_json("/get_model_info", model_info),
      without_key(get_json("/health", [&] { return check_health(engine); })),
      get("/metrics", scrape),
  };
  for (const PageFile& file : page_files()) {
    routes.push_back(without_key(get(file.path, [file] { return page_response(file); })));
  }
  return {.routes = std::move(routes), .error_shape = openai::error_body, .screen = std::move(access)};
}

}  // namespace isobit
