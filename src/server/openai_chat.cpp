#include <nlohmann/json.hpp>
#include <utility>

#include "server/openai.h"

namespace isobit::openai {
namespace {

class ChatReply final : public Envelope {
 public:
  ChatReply(const Engine& engine, const Settings& settings, std::span<const Request> requests, bool has_logprobs)
      : Envelope(engine, settings, {"chatcmpl", "chat.completion", "chat.completion.chunk"}, requests),
        has_logprobs_(has_logprobs) {}

 private:
  void describe(const Output& output, bool is_first, Json& choice, Json& body) override {
    Json& message = choice[settings().streamed ? "delta" : "message"];
    if (is_first) message["role"] = "assistant";
    message["content"] = output.text;
    Json& logprobs = choice["logprobs"];
    if (has_logprobs_) logprobs["content"] = describe_tokens(output.tokens);
    if (is_first && output.choice == 0) describe_prompt(output, body);
  }

  // The official client would count the logprobs of a choice's first chunk twice.
  bool opens_with_empty_chunk() const override { return true; }

  Json describe_tokens(std::span<const OutputToken> tokens) const {
    Json entries = Json::array();
    for (const OutputToken& token : tokens) {
      Json& alternatives = entries.emplace_back(describe_token(token.id, token.logprob))["top_logprobs"];
      alternatives = Json::array();
      for (const auto& [id, logprob] : token.top) alternatives.push_back(describe_token(id, logprob));
    }
    return entries;
  }

  Json describe_token(int32_t id, float logprob) const {
    const std::string bytes = engine().token_bytes(id);
    Json entry = object_with_room(4);
    entry["token"] = token_name(id);
    entry["logprob"] = logprob_number(logprob);
    entry["bytes"] = std::vector<uint8_t>(bytes.begin(), bytes.end());
    return entry;
  }

  bool has_logprobs_;
};

// Many templates take only a string.
std::string read_content(const RequestFields& message) {
  const Json* content = message.find("content");
  if (!content || !content->is_array()) return message.get<std::string>("content").value_or("");
  std::string text;
  for (size_t i = 0; i < content->size(); ++i) {
    const RequestFields part((*content)[i], fmt::format("{}[{}]", message.name_of("content"), i));
    const auto type = part.required<std::string>("type");
    require(type == "text", "{} is '{:.40}', but only text parts are implemented", part.name_of("type"), type);
    if (i > 0) text += '\n';
    text += part.required<std::string>("text");
  }
  return text;
}

Json read_message(const RequestFields& message) {
  const auto role = message.required<std::string>("role");
  require(role == "system" || role == "developer" || role == "user" || role == "assistant" || role == "tool",
          "{} must be system, developer, user, assistant or tool, not '{:.40}'", message.name_of("role"), role);
  require(role == "assistant" || message.find("content"), "{} is required", message.name_of("content"));
  const Json* calls = message.find("tool_calls");
  require(!calls || calls->empty(), "{} is not implemented; leave it out", message.name_of("tool_calls"));
  Json result = message.json();
  result.erase("tool_calls");
  result["role"] = role == "developer" ? "system" : role;  // most templates would drop or refuse it
  result["content"] = read_content(message);
  return result;
}

}  // namespace

std::vector<int32_t> encode_messages(const Engine& engine, const Json& defaults, const RequestFields& body) {
  for (const std::string_view key : {"echo", "add_special_tokens"}) {
    require(!body.get<bool>(key).value_or(false), "{} is not implemented for messages; leave it out", key);
  }
  const Json& given = body.at("messages");
  require(given.is_array() && !given.empty(), "messages must be a list of at least one message");
  Json messages = Json::array();
  for (const Json& message : given) {
    messages.push_back(read_message(RequestFields(message, fmt::format("messages[{}]", messages.size()))));
  }
  const bool continues = body.get<bool>("continue_final_message").value_or(false);
  const bool opens_turn = body.get<bool>("add_generation_prompt").value_or(!continues);
  require(!continues || !opens_turn, "continue_final_message and add_generation_prompt cannot both be true");

  Json variables = defaults;
  if (const auto effort = body.get<std::string>("reasoning_effort")) {
    variables["reasoning_effort"] = *effort;
    variables["enable_thinking"] = *effort != "none";
  }
  if (const Json* documents = body.find("documents")) variables["documents"] = *documents;
  variables["add_generation_prompt"] = opens_turn;
  if (continues) variables["continue_final_message"] = true;
  variables.update(body.object("chat_template_kwargs").json());
  variables["messages"] = std::move(messages);
  return engine.encode_chat(variables);
}

void chat(Engine& engine, const Json& defaults, const RequestFields& body, const std::shared_ptr<Exchange>& exchange) {
  Settings settings(engine, body, 1);
  SamplingParams& sampling = settings.sampling;
  for (const std::string_view key : {"max_tokens", "max_completion_tokens"}) {
    if (const auto limit = body.get<int>(key)) sampling.max_tokens = limit;
  }
  const bool has_logprobs = body.get<bool>("logprobs").value_or(false);
  sampling.logprobs = body.get<int>("top_logprobs").value_or(0);
  require(has_logprobs || sampling.logprobs == 0, "top_logprobs needs logprobs to be true");

  std::vector<Request> requests;
  requests.push_back(settings.request_for(encode_messages(engine, defaults, body)));
  auto reply = std::make_unique<ChatReply>(engine, settings, requests, has_logprobs);
  generate(engine, std::move(requests), std::move(reply), settings.streamed, exchange);
}

}  // namespace isobit::openai
