#include "server/openai.h"

#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/random.h"

namespace isobit::openai {
namespace {

constexpr int64_t kMaxChoices = 8192;
constexpr size_t kMaxSettingEntries = 1 << 21;

// Each field that is not implemented, with the values, besides null and empty ones, that ask for nothing.
constexpr std::string_view kUnimplemented = R"({
  "tools": [], "tool_choice": ["none", "auto"], "functions": [], "function_call": ["none", "auto"],
  "response_format": [{"type": "text"}], "structured_outputs": [], "structural_tag": [], "guided_json": [],
  "guided_regex": [], "guided_choice": [], "guided_grammar": [], "json_schema": [], "regex": [], "ebnf": [],
  "grammar": [], "modalities": [["text"]], "audio": [], "web_search_options": [], "suffix": [], "best_of": [1],
  "use_beam_search": [false], "length_penalty": [1], "bad_words": [], "allowed_token_ids": [], "stop_regex": [],
  "truncate_prompt_tokens": [], "prompt_embeds": [], "logits_processors": [], "custom_logit_processor": [],
  "vllm_xargs": [], "chat_template": [], "lora_path": [], "thinking_token_budget": [], "typical_p": [1],
  "repeat_penalty": [1], "mirostat": [0], "no_stop_trim": [false]
})";

std::string new_id(std::string_view prefix) {
  static const uint64_t kKey = random_bits(std::random_device()(), std::random_device()());
  static std::atomic<uint64_t> count = 0;
  return fmt::format("{}-{:016x}", prefix, random_bits(kKey, count++));
}

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

bool is_utf8(std::string_view bytes) {
  const auto* data = reinterpret_cast<const utf8proc_uint8_t*>(bytes.data());
  return utf8proc_decompose(data, std::ssize(bytes), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

std::string_view finish_name(FinishReason reason) {
  if (reason == FinishReason::kStop) return "stop";
  return reason == FinishReason::kLength ? "length" : "abort";
}

Json nest_experts(std::span<const int16_t> experts, const EngineInfo& info) {
  Json rows = Json::array();
  for (auto next = experts.begin(); next != experts.end();) {
    Json& row = rows.emplace_back(Json::array());
    for (int layer = 0; layer < info.expert_layers; ++layer, next += info.experts_per_token) {
      row.push_back(Json::array_t(next, next + info.experts_per_token));
    }
  }
  return rows;
}

}  // namespace

std::string error_body(int status, std::string_view message) {
  const char* type = status >= 500 ? "server_error" : status == 401 ? "authentication_error" : "invalid_request_error";
  return to_text({{"error", {{"message", message}, {"type", type}, {"param", nullptr}, {"code", status}}}});
}

void check_servable(const Engine& engine, const RequestFields& body) {
  const std::string& served = engine.info().model_name;
  if (const auto model = body.get<std::string>("model"); model && !model->empty() && *model != served) {
    throw HttpError(404, fmt::format("the model '{:.200}' does not exist; this server has '{}'", *model, served));
  }
  static const Json kHarmless = Json::parse(kUnimplemented);
  for (const auto& [key, harmless] : kHarmless.get_ref<const Json::object_t&>()) {
    const Json* value = body.find(key);
    if (!value || *value == Json("") || (value->is_array() && value->empty())) continue;
    // An empty schema still asks for JSON.
    if (value->empty() && !key.ends_with("json") && !key.ends_with("schema")) continue;
    require(std::find(harmless.begin(), harmless.end(), *value) != harmless.end(),
            "{} is not implemented, and ignoring it would change the result; leave it out", key);
  }
}

Settings::Settings(const Engine& engine, const RequestFields& body, size_t prompts)
    : sampling(read_sampling(body, engine.info().default_sampling)),
      priority(body.get<int>("priority").value_or(0)),
      cache_salt(body.get<std::string>("cache_salt").value_or("")),
      return_routed_experts(body.get<bool>("return_routed_experts").value_or(false)),
      prompt_logprobs(body.get<int>("prompt_logprobs")),
      streamed(body.get<bool>("stream").value_or(false)),
      usage_at_end(body.object("stream_options").get<bool>("include_usage").value_or(false)),
      usage_in_every_chunk(body.object("stream_options").get<bool>("continuous_usage_stats").value_or(false)) {
  const bool has_text = engine.info().has_tokenizer;
  sampling.detokenize &= has_text;
  sampling.prompt_logprobs = prompt_logprobs;
  return_token_ids = body.get<bool>("return_token_ids").value_or(false) || !sampling.detokenize;
  tokens_as_ids = body.get<bool>("return_tokens_as_token_ids").value_or(false) || !has_text;
  require(prompt_logprobs.value_or(0) >= 0, "prompt_logprobs must not be negative");
  require(sampling.n >= 1, "n must be at least 1, not {}", sampling.n);
  const int64_t choices = static_cast<int64_t>(prompts) * sampling.n;
  require(choices <= kMaxChoices, "the prompts times n come to {} choices, over the limit of {}; split the request",
          choices, kMaxChoices);
  // Each prompt gets a copy of these.
  size_t entries = sampling.logit_bias.size() + sampling.stop_token_ids.size() + sampling.stop.size();
  for (const std::string& stop : sampling.stop) entries += stop.size();
  require(prompts * entries <= kMaxSettingEntries,
          "logit_bias, stop and stop_token_ids are too long to repeat for {} prompts; split the request", prompts);
}

Request Settings::request_for(std::vector<int32_t> prompt) const {
  return {std::move(prompt), sampling, priority, cache_salt, return_routed_experts};
}

Envelope::Envelope(const Engine& engine, Settings settings, Names names, std::span<const Request> requests)
    : engine_(engine),
      settings_(std::move(settings)),
      names_(names),
      id_(new_id(names.id_prefix)),
      created_(std::time(nullptr)),
      started_(requests.size() * settings_.sampling.n) {
  for (const Request& request : requests) {
    prompts_.push_back(request.prompt);
    prompt_tokens_ += std::ssize(request.prompt);
  }
}

std::string Envelope::whole(std::span<const Output> choices) {
  Json body = start_body(names_.whole);
  for (const Output& output : choices) add_choice(output, body);
  body["usage"] = usage();
  return to_text(body);
}

std::string Envelope::events(const Output& news) {
  if (started_[news.choice] || !opens_with_empty_chunk()) return chunk(news);
  const std::string opening =
      chunk({.choice = news.choice, .prompt_tokens = news.prompt_tokens, .cached_tokens = news.cached_tokens});
  return opening + chunk(news);
}

std::string Envelope::chunk(const Output& news) {
  Json body = start_body(names_.chunk);
  add_choice(news, body);
  if (settings_.usage_at_end) body["usage"] = settings_.usage_in_every_chunk ? usage() : Json();
  return event(to_text(body));
}

std::string Envelope::last_events() {
  if (!settings_.usage_at_end) return event("[DONE]");
  Json body = start_body(names_.chunk);
  body["usage"] = usage();
  return event(to_text(body)) + event("[DONE]");
}

std::string Envelope::error_events(std::string_view message) {
  return event(error_body(500, message)) + event("[DONE]");
}

std::string Envelope::token_name(int32_t id) const {
  std::string bytes = settings_.tokens_as_ids ? "" : engine_.token_bytes(id);
  if (bytes.empty()) return fmt::format("token_id:{}", id);
  if (is_utf8(bytes)) return bytes;
  return fmt::format("bytes:\\x{:02x}", fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), "\\x"));
}

void Envelope::describe_prompt(const Output& first, Json& into) const {
  if (settings_.return_token_ids) into["prompt_token_ids"] = prompt_of(first);
  if (!settings_.prompt_logprobs) return;
  Json positions = Json::array({nullptr});
  for (const OutputToken& token : first.prompt_tokens) {
    Json& position = positions.emplace_back(object_with_room(token.top.size() + 1));
    const auto add = [&](int32_t id, float logprob, int rank) {
      Json& entry = position[std::to_string(id)] = object_with_room(3);
      entry["logprob"] = logprob_number(logprob);
      entry["rank"] = rank;
      entry["decoded_token"] = token_name(id);
    };
    add(token.id, token.logprob, token.rank);
    for (int i = 0; i < std::min<int>(*settings_.prompt_logprobs, token.top.size()); ++i) {
      if (token.top[i].id != token.id) add(token.top[i].id, token.top[i].logprob, i + 1);
    }
  }
  into["prompt_logprobs"] = std::move(positions);
}

const std::vector<int32_t>& Envelope::prompt_of(const Output& output) const {
  return prompts_[output.choice / settings_.sampling.n];
}

Json Envelope::start_body(std::string_view object) const {
  Json body = object_with_room(8);
  body["id"] = id_;
  body["object"] = object;
  body["created"] = created_;
  body["model"] = engine_.info().model_name;
  body["choices"] = Json::array();
  return body;
}

void Envelope::add_choice(const Output& output, Json& body) {
  completion_tokens_ += std::ssize(output.tokens);
  Json choice = object_with_room(8);
  choice["index"] = output.choice;
  describe(output, !started_[output.choice], choice, body);
  if (!started_[output.choice] && output.choice % settings_.sampling.n == 0) cached_tokens_ += output.cached_tokens;
  started_[output.choice] = true;
  if (settings_.return_token_ids) {
    Json& ids = choice["token_ids"] = Json::array();
    for (const OutputToken& token : output.tokens) ids.push_back(token.id);
  }
  choice["finish_reason"] = output.finish ? Json(finish_name(*output.finish)) : Json();
  if (output.finish) {
    Json& cause = choice["stop_reason"];
    if (output.stop_token) cause = *output.stop_token;
    if (output.stop_string) cause = *output.stop_string;
    if (settings_.return_routed_experts) choice["routed_experts"] = nest_experts(output.routed_experts, engine_.info());
  }
  body["choices"].push_back(std::move(choice));
}

Json Envelope::usage() const {
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", completion_tokens_},
          {"total_tokens", prompt_tokens_ + completion_tokens_},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
}

double logprob_number(float logprob) {
  constexpr double kImpossible = -9999;  // OpenAI's stand-in, since JSON has no infinity
  return std::isfinite(logprob) ? logprob : kImpossible;
}

}  // namespace isobit::openai
