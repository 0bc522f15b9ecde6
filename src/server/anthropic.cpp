// Anthropic's Messages API.
#include <utility>

#include "server/block_reply.h"
#include "server/protocols.h"
#include "server/sampling_fields.h"
#include "server/wording.h"

namespace isobit::anthropic {
namespace {

using Kind = Piece::Kind;

// Thoughts are not signed, but some clients drop one that has no signature.
constexpr std::string_view kSignature = "unsigned";

std::string event(std::string_view type, const Json& fields = Json::object()) {
  Json data = object_with_room(4);
  data["type"] = type;
  data.update(fields);
  return named_event(type, to_text(data));
}

class MessageReply final : public BlockReply {
 public:
  MessageReply(const Engine& engine, OutputFormat format, const Request& request)
      : BlockReply(std::move(format), request),
        model_(engine.info().model_name),
        max_tokens_(request.sampling.max_tokens.value_or(INT32_MAX)) {}

  std::string last_events() override {
    return event("message_delta", {{"delta", ending()}, {"usage", usage()}}) + event("message_stop");
  }

  std::string error_events(std::string_view message) override { return named_event("error", error_body(500, message)); }

 private:
  Json summary() const override {
    Json content = Json::array();
    for (const Block& block : blocks()) content.push_back(describe(block));
    Json message = {{"id", id_}, {"type", "message"}, {"role", "assistant"}, {"model", model_}, {"usage", usage()}};
    message.update(ending());
    message["content"] = std::move(content);
    return message;
  }

  std::string begin() override { return event("message_start", {{"message", summary()}}); }

  std::string open() override {
    return event("content_block_start", {{"index", index()}, {"content_block", describe(blocks().back())}});
  }

  std::string extend(const std::string& text) override {
    const Kind kind = blocks().back().kind;
    // Clients fail on input that is no JSON, so a call's is sent once it can be checked.
    if (kind == Kind::kCall) return event("ping");
    return kind == Kind::kText ? delta("text_delta", "text", text) : delta("thinking_delta", "thinking", text);
  }

  std::string close() override {
    const Block& block = blocks().back();
    std::string events;
    if (block.kind == Kind::kReasoning) events = delta("signature_delta", "signature", kSignature);
    if (block.kind == Kind::kCall) {
      events = delta("input_json_delta", "partial_json", to_text(arguments_as_object(block.text)));
    }
    return events + event("content_block_stop", {{"index", index()}});
  }

  std::string delta(std::string_view type, std::string_view key, std::string_view text) const {
    constexpr std::string_view kType = "content_block_delta";
    return named_event(kType, fmt::format(R"({{"type":"{}","index":{},"delta":{{"type":"{}","{}":{}}}}})", kType,
                                          index(), type, key, to_text(text)));
  }

  static Json describe(const Block& block) {
    if (block.kind == Kind::kText) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::kReasoning) {
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", block.text.empty() ? "" : kSignature}};
    }
    return {{"type", "tool_use"},
            {"id", "toolu_" + block.id},
            {"name", block.name},
            {"input", arguments_as_object(block.text)}};
  }

  Json ending() const {
    const bool by_sequence = state().stop_string && !has_calls();
    return {{"stop_reason", stop_reason()}, {"stop_sequence", by_sequence ? Json(*state().stop_string) : Json()}};
  }

  Json stop_reason() const {
    if (!state().finish) return nullptr;
    if (state().finish != FinishReason::kStop) {
      return std::ssize(generated()) < max_tokens_ ? "model_context_window_exceeded" : "max_tokens";
    }
    return has_calls() ? "tool_use" : state().stop_string ? "stop_sequence" : "end_turn";
  }

  Json usage() const {
    return {{"input_tokens", prompt_tokens() - state().cached_tokens},
            {"cache_read_input_tokens", state().cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", generated().size()}};
  }

  size_t index() const { return blocks().size() - 1; }

  std::string id_ = new_id("msg_");
  std::string model_;
  int max_tokens_;
};

std::string read_system(const RequestFields& body) {
  if (!body.at("system").is_array()) return body.required<std::string>("system");
  std::string system;
  for (const RequestFields& block : body.objects("system")) {
    // Claude Code puts a value here that changes with each request, which would defeat the prefix cache.
    const std::string text = read_text_part(block);
    if (!text.starts_with("x-anthropic-billing-header:")) append_line(system, text);
  }
  return system;
}

void read_assistant_blocks(const RequestFields& message, Conversation& conversation) {
  conversation.add("assistant", "");
  for (const RequestFields& block : message.objects("content")) {
    const auto type = block.required<std::string>("type");
    if (type == "tool_use") {
      conversation.add_call(block.required<std::string>("id"), block.required<std::string>("name"),
                            block.object("input").json());
    } else if (type == "thinking") {
      conversation.extend("reasoning_content", block.required<std::string>("thinking"));
    } else if (type != "redacted_thinking") {
      conversation.extend("content", read_text_part(block));
    }
  }
}

// Each tool's result is a message of its own to a template.
void read_user_blocks(const RequestFields& message, std::string_view role, Conversation& conversation) {
  bool in_text = false;
  for (const RequestFields& block : message.objects("content")) {
    const bool is_result = block.required<std::string>("type") == "tool_result";
    if (is_result) {
      conversation.add_tool_result(block.required<std::string>("tool_use_id"), read_text_content(block, "content"));
    } else {
      if (!in_text) conversation.add(role, "");
      conversation.extend("content", read_text_part(block));
    }
    in_text = !is_result;
  }
}

void read_tools(const RequestFields& body, Conversation& conversation) {
  using ToolChoice = Conversation::ToolChoice;
  for (const RequestFields& tool : body.objects("tools")) {
    const auto type = tool.get<std::string>("type").value_or("custom");
    require(type == "custom", "{} is '{:.40}', but only tools with an input_schema are implemented",
            tool.name_of("type"), type);
    conversation.add_tool(tool);
  }
  const RequestFields choice = body.object("tool_choice");
  const auto type = choice.get<std::string>("type").value_or("auto");
  require(type == "auto" || type == "none" || type == "any" || type == "tool",
          "tool_choice.type must be auto, any, tool or none, not '{:.40}'", type);
  if (type != "auto") conversation.tool_choice = type == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  if (type == "tool") conversation.named_tool = choice.required<std::string>("name");
  conversation.parallel_calls = !choice.get<bool>("disable_parallel_tool_use").value_or(false);
}

std::string_view error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 413) return "request_too_large";
  return status >= 500 ? "api_error" : "invalid_request_error";
}

}  // namespace

Conversation read_conversation(const RequestFields& body) {
  Conversation conversation;
  if (std::string system = body.find("system") ? read_system(body) : ""; !system.empty()) {
    conversation.add("system", std::move(system));
  }
  const size_t before = conversation.messages.size();
  for (const RequestFields& message : body.objects("messages")) {
    const std::string role = read_role(message);
    if (!message.at("content").is_array()) {
      conversation.add(role, message.required<std::string>("content"));
    } else if (role == "assistant") {
      read_assistant_blocks(message, conversation);
    } else {
      read_user_blocks(message, role, conversation);
    }
  }
  require(conversation.messages.size() > before, "messages must be a list of at least one message");
  const Json& last = conversation.messages.back();
  conversation.continues = last.at("role") == "assistant" && !last.contains("tool_calls");
  conversation.opens_turn = !conversation.continues;
  read_tools(body, conversation);
  if (const auto thinking = body.object("thinking").get<std::string>("type")) {
    conversation.variables["enable_thinking"] = *thinking != "disabled";
  }
  conversation.variables.update(body.object("chat_template_kwargs").json());
  return conversation;
}

Order create_message(const Engine& engine, const Prompter& prompter, const RequestFields& body) {
  Request request = read_request(engine, body);
  SamplingParams& sampling = request.sampling;
  sampling.max_tokens = body.required<int>("max_tokens");
  if (auto stops = body.get<std::vector<std::string>>("stop_sequences")) sampling.stop = std::move(*stops);
  read_response_format(body.object("output_config").object("format"), sampling);
  read_response_format(body.object("output_format"), sampling);
  OutputFormat format = prompter.prepare(read_conversation(body), request);
  Order order{.reply = std::make_unique<MessageReply>(engine, std::move(format), request)};
  order.requests.push_back(std::move(request));
  return order;
}

std::string error_body(int status, std::string_view message) {
  return to_text({{"type", "error"}, {"error", {{"type", error_type(status)}, {"message", message}}}});
}

}  // namespace isobit::anthropic
