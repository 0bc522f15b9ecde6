#include "server/openai.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "server/protocols.h"
#include "server/sampling_fields.h"
#include "server/wording.h"

namespace isobit::openai {
namespace {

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

Settings::Settings(const Engine& engine, const RequestFields& body, size_t prompts)
    : request(read_request(engine, body)),
      prompt_logprobs(body.get<int>("prompt_logprobs")),
      streamed(is_streamed(body)),
      usage_at_end(body.object("stream_options").get<bool>("include_usage").value_or(false)),
      usage_in_every_chunk(body.object("stream_options").get<bool>("continuous_usage_stats").value_or(false)) {
  request.sampling.prompt_logprobs = prompt_logprobs;
  request.return_routed_experts = body.get<bool>("return_routed_experts").value_or(false);
  return_token_ids = body.get<bool>("return_token_ids").value_or(false) || !request.sampling.detokenize;
  tokens_as_ids = body.get<bool>("return_tokens_as_token_ids").value_or(false);
  require(prompt_logprobs.value_or(0) >= 0, "prompt_logprobs must not be negative");
  check_copies(request, prompts);
}

Envelope::Envelope(const Engine& engine, Settings settings, Names names, std::span<const Request> requests)
    : engine_(engine),
      settings_(std::move(settings)),
      names_(names),
      id_(new_id(names.id_prefix)),
      created_(std::time(nullptr)),
      started_(requests.size() * settings_.request.sampling.n) {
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
  return data_event(to_text(body));
}

std::string Envelope::last_events() {
  if (!settings_.usage_at_end) return data_event("[DONE]");
  Json body = start_body(names_.chunk);
  body["usage"] = usage();
  return data_event(to_text(body)) + data_event("[DONE]");
}

std::string Envelope::error_events(std::string_view message) {
  return data_event(error_body(500, message)) + data_event("[DONE]");
}

std::string Envelope::name_of(int32_t token) const { return token_name(engine_, token, settings_.tokens_as_ids); }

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
      entry["decoded_token"] = name_of(id);
    };
    add(token.id, token.logprob, token.rank);
    for (int i = 0; i < std::min<int>(*settings_.prompt_logprobs, token.top.size()); ++i) {
      if (token.top[i].id != token.id) add(token.top[i].id, token.top[i].logprob, i + 1);
    }
  }
  into["prompt_logprobs"] = std::move(positions);
}

const std::vector<int32_t>& Envelope::prompt_of(const Output& output) const {
  return prompts_[output.choice / settings_.request.sampling.n];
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
  if (!started_[output.choice] && output.choice % settings_.request.sampling.n == 0)
    cached_tokens_ += output.cached_tokens;
  started_[output.choice] = true;
  if (settings_.return_token_ids) {
    Json& ids = choice["token_ids"] = Json::array();
    for (const OutputToken& token : output.tokens) ids.push_back(token.id);
  }
  choice["finish_reason"] = nullptr;
  if (output.finish) {
    const bool awaits_tools = output.finish == FinishReason::kStop && has_calls(output.choice);
    choice["finish_reason"] = awaits_tools ? "tool_calls" : finish_name(*output.finish);
    Json& cause = choice["stop_reason"];
    if (output.stop_token) cause = *output.stop_token;
    if (output.stop_string) cause = *output.stop_string;
    if (settings_.request.return_routed_experts)
      choice["routed_experts"] = nest_experts(output.routed_experts, engine_.info());
  }
  body["choices"].push_back(std::move(choice));
}

Json Envelope::usage() const {
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", completion_tokens_},
          {"total_tokens", prompt_tokens_ + completion_tokens_},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
}

}  // namespace isobit::openai
