// OpenAI's Responses API, without stored state.
#include <algorithm>
#include <ctime>
#include <utility>

#include "server/block_reply.h"
#include "server/protocols.h"
#include "server/sampling_fields.h"
#include "server/wording.h"

namespace isobit::openai {
namespace {

using Kind = Piece::Kind;

// The fields in which a response repeats its request.
Json describe_request(const Engine& engine, const RequestFields& body, const SamplingParams& sampling) {
  static const Json kDefaults = Json::parse(R"({
    "object": "response", "store": false, "previous_response_id": null, "error": null})");
  static const Json kEchoed = Json::parse(R"({
    "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
    "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "truncation": "disabled"})");
  Json response = object_with_room(24);
  response["id"] = new_id("resp_");
  response["created_at"] = std::time(nullptr);
  response["model"] = engine.info().model_name;
  response.update(kDefaults);
  for (const auto& [key, absent] : kEchoed.get_ref<const Json::object_t&>()) {
    response[key] = body.find(key) ? body.at(key) : absent;
  }
  // The shortest digits of the float, so that 0.6 comes back as 0.6.
  response["temperature"] = Json::parse(fmt::format("{}", sampling.temperature));
  response["top_p"] = Json::parse(fmt::format("{}", sampling.top_p));
  return response;
}

class ResponseReply final : public BlockReply {
 public:
  ResponseReply(const Engine& engine, OutputFormat format, const Request& request, const RequestFields& body)
      : BlockReply(std::move(format), request),
        engine_(engine),
        head_(describe_request(engine, body, request.sampling)) {}

  std::string last_events() override {
    return event(is_cut_off() ? "response.incomplete" : "response.completed", {{"response", summary()}});
  }

  std::string error_events(std::string_view message) override {
    const std::string opening = sequence_number_ == 0 ? begin() : "";
    Json response = summary();
    response["status"] = "failed";
    response["error"] = {{"code", "server_error"}, {"message", message}};
    return opening + event("response.failed", {{"response", std::move(response)}});
  }

 private:
  Json summary() const override {
    Json response = head_;
    response["status"] = !state().finish ? "in_progress" : is_cut_off() ? "incomplete" : "completed";
    response["incomplete_details"] = is_cut_off() ? Json{{"reason", "max_output_tokens"}} : Json();
    response["usage"] = state().finish ? usage() : Json();
    Json& output = response["output"] = Json::array();
    for (const Block& block : blocks()) output.push_back(item(block, /*is_done=*/true));
    return response;
  }

  std::string begin() override {
    const Json fields = {{"response", summary()}};
    const std::string created = event("response.created", fields);
    return created + event("response.in_progress", fields);
  }

  std::string open() override {
    const Block& block = blocks().back();
    std::string events = item_event("response.output_item.added", /*is_done=*/false);
    if (block.kind != Kind::kCall) events += inner_event("response.content_part.added", "part", part(block));
    return events;
  }

  std::string extend(const std::string& text) override { return inner_event(stream_name() + ".delta", "delta", text); }

  std::string close() override {
    const Block& block = blocks().back();
    const bool is_call = block.kind == Kind::kCall;
    std::string events = inner_event(stream_name() + ".done", is_call ? "arguments" : "text", block.text);
    if (!is_call) events += inner_event("response.content_part.done", "part", part(block));
    return events + item_event("response.output_item.done", /*is_done=*/true);
  }

  std::string event(std::string_view type, Json fields) {
    fields["type"] = type;
    fields["sequence_number"] = sequence_number_++;
    return named_event(type, to_text(fields));
  }

  std::string item_event(std::string_view type, bool is_done) {
    return event(type, {{"output_index", blocks().size() - 1}, {"item", item(blocks().back(), is_done)}});
  }

  std::string inner_event(std::string_view type, std::string_view key, Json value) {
    const Block& block = blocks().back();
    Json fields = object_with_room(8);
    fields["item_id"] = item_id(block);
    fields["output_index"] = blocks().size() - 1;
    if (block.kind != Kind::kCall) fields["content_index"] = 0;
    if (key == "arguments") fields["name"] = block.name;
    if (block.kind == Kind::kText && key != "part") fields["logprobs"] = Json::array();
    fields[key] = std::move(value);
    return event(type, std::move(fields));
  }

  std::string stream_name() const {
    const Kind kind = blocks().back().kind;
    if (kind == Kind::kCall) return "response.function_call_arguments";
    return kind == Kind::kText ? "response.output_text" : "response.reasoning_text";
  }

  Json item(const Block& block, bool is_done) const {
    const bool is_incomplete = is_cut_off() && &block == &blocks().back();
    Json result = object_with_room(6);
    result["id"] = item_id(block);
    result["status"] = !is_done ? "in_progress" : is_incomplete ? "incomplete" : "completed";
    if (block.kind == Kind::kCall) {
      result.update({{"type", "function_call"},
                     {"call_id", "call_" + block.id},
                     {"name", block.name},
                     {"arguments", block.text}});
      return result;
    }
    result.update(block.kind == Kind::kText ? Json{{"type", "message"}, {"role", "assistant"}}
                                            : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    result["content"] = is_done ? Json::array({part(block)}) : Json::array();
    return result;
  }

  static Json part(const Block& block) {
    if (block.kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"}, {"annotations", Json::array()}, {"logprobs", Json::array()}, {"text", block.text}};
  }

  static std::string item_id(const Block& block) {
    return (block.kind == Kind::kCall ? "fc_" : block.kind == Kind::kText ? "msg_" : "rs_") + block.id;
  }

  Json usage() const {
    return {{"input_tokens", prompt_tokens()},
            {"input_tokens_details", {{"cached_tokens", state().cached_tokens}}},
            {"output_tokens", generated().size()},
            {"output_tokens_details", {{"reasoning_tokens", count_reasoning_tokens()}}},
            {"total_tokens", prompt_tokens() + generated().size()}};
  }

  // Up to and including the thought's end.
  size_t count_reasoning_tokens() const {
    if (blocks().empty() || blocks().front().kind != Kind::kReasoning) return 0;
    size_t count = 0;
    for (std::string tail; count < generated().size() && tail.find(kThoughtEnd) == std::string::npos; ++count) {
      tail.erase(0, tail.size() - std::min(tail.size(), kThoughtEnd.size()));
      tail += engine_.token_bytes(generated()[count]);
    }
    return count;
  }

  bool is_cut_off() const { return state().finish && state().finish != FinishReason::kStop; }

  const Engine& engine_;
  Json head_;
  int64_t sequence_number_ = 0;
};

// A turn of the assistant comes as several items, and is one message to a template.
void read_item(const RequestFields& item, Conversation& conversation) {
  const auto type = item.get<std::string>("type").value_or("message");
  if (type == "function_call_output") {
    return conversation.add_tool_result(item.required<std::string>("call_id"), read_text_content(item, "output"));
  }
  require(type == "message" || type == "reasoning" || type == "function_call",
          "{} must be message, reasoning, function_call or function_call_output, not '{:.40}'", item.name_of("type"),
          type);
  const std::string role = type == "message" ? read_role(item) : "assistant";
  const Json& messages = conversation.messages;
  if (role != "assistant" || messages.empty() || messages.back().at("role") != role) conversation.add(role, "");
  if (type == "function_call") {
    conversation.add_call(item.required<std::string>("call_id"), item.required<std::string>("name"),
                          arguments_as_object(item.required<std::string>("arguments")));
  } else if (type == "reasoning") {
    conversation.extend("reasoning_content", read_text_content(item, item.find("content") ? "content" : "summary"));
  } else {
    require(item.find("content") != nullptr, "{} is required", item.name_of("content"));
    conversation.extend("content", read_text_content(item, "content"));
  }
}

Conversation read_input(const RequestFields& body) {
  Conversation conversation;
  if (auto instructions = body.get<std::string>("instructions"); instructions && !instructions->empty()) {
    conversation.add("system", std::move(*instructions));
  }
  if (body.at("input").is_string()) {
    conversation.add("user", body.required<std::string>("input"));
  } else {
    for (const RequestFields& item : body.objects("input")) read_item(item, conversation);
  }
  conversation.read_openai_tools(body);
  if (const auto effort = body.object("reasoning").get<std::string>("effort")) conversation.set_effort(*effort);
  conversation.variables.update(body.object("chat_template_kwargs").json());
  return conversation;
}

}  // namespace

Order respond(const Engine& engine, const Prompter& prompter, const RequestFields& body) {
  for (const std::string_view key : {"previous_response_id", "conversation", "prompt"}) {
    require(!body.find(key), "{} needs stored state, and this server keeps none; send the whole conversation as input",
            key);
  }
  const auto included = body.get<std::vector<std::string>>("include").value_or(std::vector<std::string>());
  require(std::ranges::count(included, "message.output_text.logprobs") == 0,
          "logprobs are not implemented for responses; use /v1/chat/completions");
  Request request = read_request(engine, body);
  if (const auto limit = body.get<int>("max_output_tokens")) request.sampling.max_tokens = limit;
  read_response_format(body.object("text").object("format"), request.sampling);
  OutputFormat format = prompter.prepare(read_input(body), request);
  Order order{.reply = std::make_unique<ResponseReply>(engine, std::move(format), request, body)};
  order.requests.push_back(std::move(request));
  return order;
}

}  // namespace isobit::openai
