#include "text/parsing/chat_format.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "text/parsing/output_parser.h"

namespace isobit {
namespace {

using Thinking = Constraint::Thinking;

constexpr std::string_view kFirst = R"({"role": "user", "content": "FIRST"})";
constexpr std::string_view kSecond = R"({"role": "user", "content": "SECOND"})";
constexpr std::string_view kSystem = R"({"role": "system", "content": "RULE"})";
constexpr std::string_view kTaggedThought = R"({"role": "assistant", "content": "<think>PLAN</think>ANSWER"})";
constexpr std::string_view kThought = R"({"role": "assistant", "content": "ANSWER", "reasoning_content": "PLAN"})";
constexpr std::string_view kCall = R"({"role": "assistant", "content": "", "tool_calls": [
  {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}]})";
constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "probe", "description": "Probes.",
  "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}}}])";

// Empty if the template refuses.
std::string probe(const ChatFormat::Render& render, std::initializer_list<std::string_view> messages,
                  std::string_view tools = "null") {
  Json variables = {{"tools", Json::parse(tools)}, {"add_generation_prompt", true}};
  for (const std::string_view message : messages) variables["messages"].push_back(Json::parse(message));
  try {
    return render(variables);
  } catch (const Error&) {
    return "";
  }
}

bool has_in_order(std::string_view text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    const size_t found = text.find(part);
    if (found == std::string_view::npos) return false;
    text.remove_prefix(found + part.size());
  }
  return true;
}

std::optional<Constraint::CallFormat> call_format_in(std::string prompt) {
  std::erase_if(prompt, is_blank);
  const auto has_call = [&](std::string_view start) {
    return has_in_order(prompt, {fmt::format("{}{}", kCallStart, start)});
  };
  if (has_call("<function=probe><parameter=key>")) return Constraint::CallFormat::kXml;
  if (has_call(R"({"name":"probe")")) return Constraint::CallFormat::kJson;
  return std::nullopt;
}

}  // namespace

ChatFormat ChatFormat::recognize(const Render& render) {
  const std::string history = probe(render, {kFirst, kTaggedThought, kSecond});
  const bool drops_old_thoughts = has_in_order(history, {"ANSWER"}) && !has_in_order(history, {"PLAN"});
  return {.reasons = drops_old_thoughts || has_in_order(probe(render, {kFirst, kThought}), {"FIRST", kThoughtStart}),
          .calls = call_format_in(probe(render, {kFirst, kCall}, kTools)),
          .takes_system = has_in_order(probe(render, {kSystem, kFirst}), {"RULE"}),
          .takes_late_system = has_in_order(probe(render, {kFirst, kSystem, kSecond}), {"FIRST", "RULE", "SECOND"}),
          .takes_repeated_roles = has_in_order(probe(render, {kFirst, kSecond}), {"FIRST", "SECOND"})};
}

Json ChatFormat::fit(Json messages) const {
  Json fitted = Json::array();
  for (Json& message : messages) {
    Json& role = message["role"];
    const bool is_early = fitted.empty() || (fitted.size() == 1 && fitted.back()["role"] == "system");
    if (role == "system" && !takes_late_system && !(is_early && takes_system)) role = "user";
    const bool stands_alone = role == "system" ? takes_late_system : takes_repeated_roles || role == "tool";
    if (stands_alone || fitted.empty() || fitted.back()["role"] != role || message.contains("tool_calls")) {
      fitted.push_back(std::move(message));
    } else {
      fitted.back()["content"].get_ref<std::string&>() += "\n\n" + message["content"].get<std::string>();
    }
  }
  return fitted;
}

Thinking ChatFormat::thinking_after(std::string_view prompt_end) const {
  prompt_end = prompt_end.substr(0, prompt_end.find_last_not_of(kBlanks) + 1);
  if (prompt_end.ends_with(kThoughtStart)) return Thinking::kOpen;
  return reasons && !prompt_end.ends_with(kThoughtEnd) ? Thinking::kOptional : Thinking::kNone;
}

Thinking ChatFormat::thinking_within(std::string_view reply) const {
  const bool is_open = has_in_order(reply, {kThoughtStart}) && !has_in_order(reply, {kThoughtEnd});
  return reasons && is_open ? Thinking::kOpen : Thinking::kNone;
}

}  // namespace isobit
