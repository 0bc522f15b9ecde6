#include <utility>

#include "server/openai.h"
#include "server/protocols.h"
#include "server/wording.h"

namespace isobit::openai {
namespace {

class ChatReply final : public Envelope {
 public:
  ChatReply(const Engine& engine, const Settings& settings, std::span<const Request> requests, OutputFormat format,
            const RequestFields& body)
      : Envelope(engine, settings, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}, requests),
        format_(std::move(format)),
        has_logprobs_(body.get<bool>("logprobs").value_or(false)),
        has_reasoning_(body.get<bool>("include_reasoning").value_or(true)) {
    for (int i = 0; i < settings.request.sampling.n; ++i) parsers_.emplace_back(format_);
  }

 private:
  void describe(const Output& output, bool is_first, Json& choice, Json& body) override {
    choice[settings().streamed ? "delta" : "message"] = describe_message(output, is_first);
    Json& logprobs = choice["logprobs"];
    if (has_logprobs_) logprobs["content"] = describe_tokens(output.tokens);
    if (is_first && output.choice == 0) describe_prompt(output, body);
  }

  // The official client would count the logprobs of a choice's first chunk twice.
  bool opens_with_empty_chunk() const override { return true; }

  bool has_calls(int choice) const override { return parsers_[choice].calls() > 0; }

  Json describe_message(const Output& output, bool is_first) {
    int index = parsers_[output.choice].calls() - 1;
    std::string reasoning;
    std::string text;
    Json calls;
    for (const Piece& piece : parse_output(parsers_[output.choice], output)) {
      if (piece.kind == Piece::Kind::kCall) {
        index += !piece.name.empty();
        calls.push_back(describe_call(piece, index));
      } else {
        (piece.kind == Piece::Kind::kText ? text : reasoning) += piece.text;
      }
    }
    Json message = object_with_room(5);
    if (is_first) message["role"] = "assistant";
    // As from OpenAI, content is null where there are only calls, so it cannot begin while that may yet be so.
    const bool surely_has_content =
        output.finish ? !has_calls(output.choice) : format_.tools.empty() && reasoning.empty();
    if (!text.empty() || surely_has_content) {
      message["content"] = std::move(text);
    } else if (is_first) {
      message["content"] = nullptr;
    }
    if (has_reasoning_ && !reasoning.empty()) {
      message["reasoning"] = reasoning;
      message["reasoning_content"] = std::move(reasoning);
    }
    if (!calls.empty()) message["tool_calls"] = std::move(calls);
    return message;
  }

  Json describe_call(const Piece& piece, int index) const {
    Json call = object_with_room(4);
    if (settings().streamed) call["index"] = index;
    if (!piece.name.empty()) {
      call["id"] = new_id("call_");
      call["type"] = "function";
      call["function"]["name"] = piece.name;
    }
    call["function"]["arguments"] = piece.text;
    return call;
  }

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
    entry["token"] = name_of(id);
    entry["logprob"] = logprob_number(logprob);
    entry["bytes"] = std::vector<uint8_t>(bytes.begin(), bytes.end());
    return entry;
  }

  OutputFormat format_;
  std::vector<OutputParser> parsers_;
  bool has_logprobs_;
  bool has_reasoning_;
};

void read_message(const RequestFields& message, Conversation& conversation) {
  const std::string role = read_role(message);
  require(role == "assistant" || message.find("content"), "{} is required", message.name_of("content"));
  Json& added = conversation.add(role, read_text_content(message, "content"));
  // A template may have a use for any other field, such as name.
  for (const auto& [key, value] : message.json().get_ref<const Json::object_t&>()) {
    if (!value.is_null() && key != "tool_calls") added.emplace(key, Json(value));
  }
  if (auto reasoning = message.get<std::string>("reasoning")) added["reasoning_content"] = std::move(*reasoning);
  for (const RequestFields& call : message.objects("tool_calls")) {
    const RequestFields function = call.object("function");
    const Json* arguments = function.find("arguments");
    conversation.add_call(call.get<std::string>("id").value_or(""), function.required<std::string>("name"),
                          arguments && arguments->is_string()
                              ? arguments_as_object(arguments->get_ref<const std::string&>())
                              : function.object("arguments").json());
  }
}

}  // namespace

Conversation read_conversation(const RequestFields& body) {
  for (const std::string_view key : {"echo", "add_special_tokens"}) {
    require(!body.get<bool>(key).value_or(false), "{} is not implemented for messages; leave it out", key);
  }
  Conversation conversation;
  for (const RequestFields& message : body.objects("messages")) read_message(message, conversation);
  require(!conversation.messages.empty(), "messages must be a list of at least one message");
  conversation.read_openai_tools(body);
  conversation.continues = body.get<bool>("continue_final_message").value_or(false);
  conversation.opens_turn = body.get<bool>("add_generation_prompt").value_or(!conversation.continues);
  require(!conversation.continues || !conversation.opens_turn,
          "continue_final_message and add_generation_prompt cannot both be true");
  if (const auto effort = body.get<std::string>("reasoning_effort")) conversation.set_effort(*effort);
  if (const Json* documents = body.find("documents")) conversation.variables["documents"] = *documents;
  conversation.variables.update(body.object("chat_template_kwargs").json());
  return conversation;
}

Order chat(const Engine& engine, const Prompter& prompter, const RequestFields& body) {
  Settings settings(engine, body, 1);
  SamplingParams& sampling = settings.request.sampling;
  for (const std::string_view key : {"max_tokens", "max_completion_tokens"}) {
    if (const auto limit = body.get<int>(key)) sampling.max_tokens = limit;
  }
  sampling.logprobs = body.get<int>("top_logprobs").value_or(0);
  require(body.get<bool>("logprobs") == true || sampling.logprobs == 0, "top_logprobs needs logprobs to be true");

  Order order;
  OutputFormat format = prompter.prepare(read_conversation(body), order.requests.emplace_back(settings.request));
  order.reply = std::make_unique<ChatReply>(engine, settings, order.requests, std::move(format), body);
  return order;
}

}  // namespace isobit::openai
