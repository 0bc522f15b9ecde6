#include "server/conversation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace isobit {
namespace {

// Chat completions nest what responses give directly.
RequestFields function_in(const RequestFields& holder) {
  return holder.find("function") ? holder.object("function") : holder;
}

std::vector<Constraint::Tool> callable_tools(const Conversation& conversation) {
  std::vector<Constraint::Tool> tools;
  if (conversation.tool_choice == Conversation::ToolChoice::kNone) return tools;
  for (const Json& tool : conversation.tools) {
    const RequestFields function(tool.at("function"));
    auto name = function.required<std::string>("name");
    if (conversation.named_tool.value_or(name) != name) continue;
    const RequestFields parameters = function.object("parameters");
    tools.push_back({std::move(name), parameters.json().empty() ? "" : to_text(parameters.json())});
  }
  require(!conversation.named_tool || !tools.empty(), "tool_choice names '{:.80}', which is not among the tools",
          conversation.named_tool.value_or(""));
  return tools;
}

}  // namespace

Json& Conversation::add(std::string_view role, std::string content) {
  Json& message = messages.emplace_back(object_with_room(4));
  message["role"] = role;
  message["content"] = std::move(content);
  return message;
}

void Conversation::extend(std::string_view field, std::string_view line) {
  append_line(messages.back().emplace(field, "").first->get_ref<std::string&>(), line);
}

void Conversation::add_call(std::string_view id, std::string_view name, Json arguments) {
  Json call = {{"id", id}, {"type", "function"}};
  call["function"]["name"] = name;
  call["function"]["arguments"] = std::move(arguments);
  messages.back()["tool_calls"].push_back(std::move(call));
}

void Conversation::add_tool_result(std::string_view call_id, std::string content) {
  add("tool", std::move(content))["tool_call_id"] = call_id;
}

void Conversation::add_tool(const RequestFields& function) {
  Json definition = object_with_room(3);
  definition["name"] = function.required<std::string>("name");
  require(!definition["name"].get_ref<const std::string&>().empty(), "{} is empty", function.name_of("name"));
  if (const auto description = function.get<std::string>("description")) definition["description"] = *description;
  for (const std::string_view key : {"parameters", "input_schema"}) {
    if (function.find(key)) definition["parameters"] = function.object(key).json();
  }
  tools.push_back({{"type", "function"}, {"function", std::move(definition)}});
}

void Conversation::read_openai_tools(const RequestFields& body) {
  for (const RequestFields& tool : body.objects("tools")) {
    const auto type = tool.get<std::string>("type").value_or("function");
    require(type == "function", "{} is '{:.40}', but only function tools are implemented", tool.name_of("type"), type);
    add_tool(function_in(tool));
  }
  parallel_calls = body.get<bool>("parallel_tool_calls").value_or(true);
  const Json* choice = body.find("tool_choice");
  if (!choice || *choice == "auto") return;
  tool_choice = *choice == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  if (*choice == "none" || *choice == "required") return;
  require(choice->is_object() && body.object("tool_choice").get<std::string>("type") == "function",
          "tool_choice must be none, auto, required, or an object of type function");
  named_tool = function_in(body.object("tool_choice")).required<std::string>("name");
}

void Conversation::set_effort(const std::string& effort) {
  variables["reasoning_effort"] = effort;
  variables["enable_thinking"] = effort != "none";
}

Prompter::Prompter(const Engine& engine, Json defaults)
    : engine_(engine), defaults_(std::move(defaults)), format_(ChatFormat::recognize([&](const Json& variables) {
        return engine.decode(engine.encode_chat(variables));
      })) {}

std::vector<int32_t> Prompter::encode(const Conversation& conversation) const {
  require(!conversation.messages.empty(), "the conversation is empty; give at least one message");
  Json variables = defaults_;
  variables["add_generation_prompt"] = conversation.opens_turn;
  if (conversation.continues) variables["continue_final_message"] = true;
  variables.update(conversation.variables);
  variables.get_ref<Json::object_t&>().reserve(variables.size() + 2);
  if (!conversation.tools.empty()) variables["tools"] = conversation.tools;
  variables["messages"] = format_.fit(conversation.messages);
  return engine_.encode_chat(variables);
}

OutputFormat Prompter::prepare(const Conversation& conversation, Request& request) const {
  request.prompt = encode(conversation);
  std::optional<Constraint>& constraint = request.sampling.constraint;
  OutputFormat output{.thinking = thinking_of(conversation, request.prompt),
                      .call_format = format_.calls.value_or(Constraint::CallFormat::kJson),
                      .tools = callable_tools(conversation),
                      .parallel_calls = conversation.parallel_calls && !conversation.named_tool,
                      .calls_after_text = !constraint};
  require(output.tools.empty() || format_.calls,
          "this model's chat template writes tool calls in neither Qwen3's JSON nor Qwen3.5's XML; leave tools out, "
          "or start the server with a --chat-template that does");
  if (conversation.tool_choice == Conversation::ToolChoice::kRequired) {
    require(!output.tools.empty(), "tool_choice demands a call, but there are no tools");
    constraint = Constraint{.kind = Constraint::Kind::kToolCalls};
  }
  if (constraint) {
    constraint->tools = output.tools;
    constraint->call_format = output.call_format;
    constraint->parallel_calls = output.parallel_calls;
    constraint->thinking = output.thinking;
  }
  return output;
}

Constraint::Thinking Prompter::thinking_of(const Conversation& conversation, std::span<const int32_t> prompt) const {
  if (conversation.continues) {
    return format_.thinking_within(conversation.messages.back().at("content").get_ref<const std::string&>());
  }
  constexpr size_t kEnoughForATag = 16;
  return format_.thinking_after(engine_.decode(prompt.last(std::min(prompt.size(), kEnoughForATag))));
}

std::string read_role(const RequestFields& message) {
  const auto role = message.required<std::string>("role");
  require(role == "system" || role == "developer" || role == "user" || role == "assistant" || role == "tool",
          "{} must be system, developer, user, assistant or tool, not '{:.40}'", message.name_of("role"), role);
  return role == "developer" ? "system" : role;
}

void append_line(std::string& text, std::string_view line) {
  if (!text.empty()) text += '\n';
  text += line;
}

std::string read_text_part(const RequestFields& part) {
  const auto type = part.required<std::string>("type");
  if (type == "refusal") return part.required<std::string>("refusal");
  require(type == "text" || type.ends_with("_text"),
          "{} is '{:.40}', but only text parts are implemented; leave out images, audio and files",
          part.name_of("type"), type);
  return part.required<std::string>("text");
}

std::string read_text_content(const RequestFields& holder, std::string_view key) {
  const Json* content = holder.find(key);
  if (!content || !content->is_array()) return holder.get<std::string>(key).value_or("");
  std::string text;
  for (const RequestFields& part : holder.objects(key)) append_line(text, read_text_part(part));
  return text;
}

std::vector<Piece> parse_output(OutputParser& parser, const Output& news) {
  using Ending = OutputParser::Ending;
  if (!news.finish) return parser.feed(news.text, Ending::kNotYet);
  return parser.feed(news.text, news.finish == FinishReason::kStop ? Ending::kStopped : Ending::kCutOff);
}

}  // namespace isobit
