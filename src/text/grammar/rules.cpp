#include "text/grammar/rules.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/grammar/schema.h"

namespace isobit {
namespace {

using Rules = xgrammar::Grammar;
using Kind = Constraint::Kind;

Rules from_format(const Json& format) {
  const auto result = Rules::FromStructuralTag(Json{{"format", format}}.dump());
  if (const auto* rules = std::get_if<Rules>(&result)) return *rules;
  throw Error(std::visit([](const auto& error) { return error.what(); }, std::get<1>(result)));
}

Rules literal(const std::string& text) { return from_format({{"type", "const_string"}, {"value", text}}); }

// The layout is fixed, as json.dumps writes it. Free whitespace lets a model run on, and makes masks ten times slower.
Rules json_rules(Json schema, Unenforceable unenforceable) {
  prepare_schema(schema, {unenforceable});
  return Rules::FromJSONSchema(schema.dump(), /*any_whitespace=*/false);
}

// Everywhere but in xgrammar, a dot does not match a newline.
std::string with_usual_dots(std::string_view regex) {
  std::string result;
  bool in_class = false;
  bool escaped = false;
  for (const char c : regex) {
    result += c == '.' && !in_class && !escaped ? "[^\\n]" : std::string(1, c);
    if (!escaped && (c == '[' || c == ']')) in_class = c == '[';
    escaped = !escaped && c == '\\';
  }
  return result;
}

Rules choice_rules(const std::vector<std::string>& choices) {
  require(!choices.empty(), "it is empty");
  std::string text = "root ::= ";
  for (const std::string& choice : choices) text += Json(choice).dump() + (&choice == &choices.back() ? "" : " | ");
  return Rules::FromEBNF(text);
}

Rules answer_rules(const Constraint& constraint) {
  switch (constraint.kind) {
    case Kind::kJsonSchema:
      return json_rules(parse_json(constraint.text, "it"), unenforceable_in(constraint));
    case Kind::kRegex:
      return Rules::FromRegex(with_usual_dots(constraint.text));
    case Kind::kChoice:
      return choice_rules(constraint.choices);
    case Kind::kGrammar:
      return constraint.text.find("::=") == std::string::npos ? Rules::FromLark(constraint.text)
                                                              : Rules::FromEBNF(constraint.text);
    default:
      return json_rules({{"type", "object"}}, Unenforceable::kRefuse);
  }
}

Rules call_rules(const Constraint::Tool& tool, Constraint::CallFormat format) {
  Json parameters = parse_json(tool.parameters.empty() ? "{}" : tool.parameters, "it");
  require(parameters.is_object(), "the parameters must be an object");
  if (parameters.empty()) parameters["properties"] = Json::object();
  parameters.emplace("type", "object");
  if (format == Constraint::CallFormat::kJson) {
    return Rules::Concat({literal(fmt::format(R"({{"name": {}, "arguments": )", Json(tool.name).dump())),
                          json_rules(parameters, Unenforceable::kIgnore), literal("}")});
  }
  prepare_schema(parameters, {.unenforceable = Unenforceable::kIgnore, .bare_strings = true});
  const Json values = {
      {"type", "json_schema"}, {"json_schema", parameters}, {"style", "qwen_xml"}, {"max_whitespace_cnt", 1}};
  return Rules::Concat({literal(fmt::format("<function={}>", tool.name)), from_format(values), literal("</function>")});
}

Rules calls_rules(const Constraint& constraint) {
  std::vector<Rules> calls;
  for (const Constraint::Tool& tool : constraint.tools) {
    try {
      calls.push_back(call_rules(tool, constraint.call_format));
    } catch (const OutOfTime&) {
      throw;
    } catch (const std::exception& error) {
      fail("in tool '{:.100}': {}", tool.name, error.what());
    }
  }
  Rules call = Rules::Concat({literal("<tool_call>\n"), Rules::Union(calls), literal("\n</tool_call>")});
  if (!constraint.parallel_calls) return call;
  return Rules::FromLark(R"(start: @call ("\n" @call)*)", std::nullopt, {{"call", call}});
}

Rules thought_rules(Constraint::Thinking thinking) {
  const bool is_open = thinking == Constraint::Thinking::kOpen;
  const Json tag = {
      {"type", "tag"}, {"begin", is_open ? "" : "<think>"}, {"content", {{"type", "any_text"}}}, {"end", "</think>"}};
  const Json gap = {{"type", "regex"}, {"pattern", R"(\n?\n?)"}};
  const Json thought = {{"type", "sequence"}, {"elements", {tag, gap}}};
  return from_format(is_open ? thought : Json{{"type", "optional"}, {"content", thought}});
}

Rules reply_rules(const Constraint& constraint) {
  if (constraint.kind == Kind::kToolCalls) {
    require(!constraint.tools.empty(), "there are none");
    return calls_rules(constraint);
  }
  const Rules answer = answer_rules(constraint);
  return constraint.tools.empty() ? answer : Rules::Union({answer, calls_rules(constraint)});
}

}  // namespace

Rules rules_of(const Constraint& constraint) {
  const Rules reply = reply_rules(constraint);
  return constraint.thinking == Constraint::Thinking::kNone
             ? reply
             : Rules::Concat({thought_rules(constraint.thinking), reply});
}

}  // namespace isobit
