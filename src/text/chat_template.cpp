#include "text/chat_template.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/jinja/strings.h"
#include "text/tokenizer_files.h"
#include "text/tokenizer_gguf.h"
#include "text/unicode.h"

namespace isobit {
namespace {

namespace fs = std::filesystem;

// Put after the text to be continued, to find where the template has placed it.
constexpr std::string_view kContinuationMark = "CONTINUE_FINAL_MESSAGE_TAG ";

struct Program {
  std::string source;
  jinja::Block statements;
};

// A config's chat_template is a string or a list of named strings.
ChatTemplate::Strings sources_in(const Json& config) {
  const auto field = config.find("chat_template");
  if (field == config.end() || field->is_null()) return {};
  if (field->is_string()) return {{"default", field->get<std::string>()}};
  ChatTemplate::Strings sources;
  try {
    for (const Json& entry : *field) sources[entry.at("name").get<std::string>()] = entry.at("template");
  } catch (const Json::exception&) {
    fail("chat_template must be a string, or a list of objects with a name and a template");
  }
  return sources;
}

ChatTemplate::Strings find_sources(const fs::path& folder, const Json& config) {
  ChatTemplate::Strings sources;
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file)) {
    sources["default"] = read_text(file);
    const fs::path tool_use = folder / "additional_chat_templates" / "tool_use.jinja";
    if (fs::exists(tool_use)) sources["tool_use"] = read_text(tool_use);
    return sources;
  }
  if (const fs::path file = folder / "chat_template.json"; fs::exists(file)) sources = sources_in(read_json(file));
  return sources.empty() ? sources_in(config) : sources;
}

jinja::Value to_value(const Json& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number()) {
    const bool too_large = json.is_number_unsigned() && !std::in_range<int64_t>(json.get<uint64_t>());
    return json.is_number_float() || too_large ? jinja::Value(json.get<double>()) : json.get<int64_t>();
  }
  if (json.is_array()) {
    jinja::Values items;
    for (const Json& item : json) items.push_back(to_value(item));
    return items;
  }
  if (!json.is_object()) return nullptr;
  jinja::Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) entries.emplace_back(key, to_value(item));
  return entries;
}

std::string run(const Program& program, const ChatTemplate::Strings& special_tokens, const Json& variables) {
  jinja::Entries entries = {{"tools", nullptr}, {"documents", nullptr}, {"add_generation_prompt", false}};
  for (const auto& [name, token] : special_tokens) entries.emplace_back(name, token);
  for (const auto& [name, value] : variables.get_ref<const Json::object_t&>()) {
    if (name != "continue_final_message") entries.emplace_back(name, to_value(value));
  }
  return jinja::render(program.statements, jinja::Dict(std::move(entries)));
}

// The field of the last message that is to be continued, if any.
std::optional<std::string> continued_field(const Json& variables) {
  const Json option = variables.value("continue_final_message", Json());
  if (option.is_string() && !option.get_ref<const std::string&>().empty()) return option.get<std::string>();
  return option == true ? std::optional<std::string>("content") : std::nullopt;
}

std::string& final_text(Json& messages, const std::string& field) {
  require(messages.is_array() && !messages.empty() && messages.back().contains(field),
          "continue_final_message is set, but the last message has no {}", field);
  Json* text = &messages.back()[field];
  if (text->is_array()) {
    for (Json& part : messages.back()[field]) {
      if (part.contains("text")) text = &part["text"];
    }
  }
  require(text->is_string(), "continue_final_message is set, but the last message's {} has no text", field);
  return text->get_ref<std::string&>();
}

std::string run_to_final_message(const Program& program, const ChatTemplate::Strings& special_tokens, Json variables,
                                 const std::string& field) {
  require(variables.value("add_generation_prompt", Json()) != true,
          "continue_final_message and add_generation_prompt exclude each other; set only one");
  require(program.source.find(field) != std::string::npos, "the chat template has no use for a message's {}", field);
  std::string& text = final_text(variables["messages"], field);
  const std::string original(jinja::strip(text));
  text += kContinuationMark;

  const std::string prompt = run(program, special_tokens, variables);
  const size_t end = prompt.rfind(jinja::strip(kContinuationMark));
  require(end != std::string::npos && jinja::find(prompt, original) != std::string::npos,
          "continue_final_message is set, but the chat template drops some of the last message");
  const std::string_view kept = std::string_view(prompt).substr(0, end);
  const bool template_trims = prompt.compare(end, kContinuationMark.size(), kContinuationMark) != 0;
  return std::string(template_trims ? trim_end(kept, jinja::is_python_space) : kept);
}

}  // namespace

struct ChatTemplate::Programs {
  std::map<std::string, Program> by_name;
};

std::unique_ptr<ChatTemplate> ChatTemplate::load(const fs::path& source, const fs::path& override_file) {
  Strings sources;
  if (!override_file.empty()) sources["default"] = read_text(override_file);
  Strings tokens;
  if (fs::is_regular_file(source)) {
    const GgufFile file(source);
    tokens = read_gguf_named_tokens(file);
    if (sources.empty()) sources = read_gguf_templates(file);
  } else if (!source.empty()) {  // An empty path would mean the working directory.
    const Json config = read_tokenizer_config(source);
    tokens = named_tokens(config);
    if (sources.empty()) sources = find_sources(source, config);
  }
  return sources.empty() ? nullptr : std::make_unique<ChatTemplate>(sources, std::move(tokens));
}

ChatTemplate::ChatTemplate(const Strings& sources, Strings special_tokens)
    : programs_(std::make_unique<Programs>()), special_tokens_(std::move(special_tokens)) {
  for (const auto& [name, source] : sources) {
    if (name == "default" || name == "tool_use") programs_->by_name[name] = {source, jinja::parse(source)};
  }
}

ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const Json& variables) const {
  require(variables.is_object(), "a chat template's variables must be an object");
  const auto& programs = programs_->by_name;
  const bool has_tools = variables.contains("tools") && !variables["tools"].is_null();
  const auto chosen = programs.find(has_tools && programs.contains("tool_use") ? "tool_use" : "default");
  require(chosen != programs.end(),
          "none of the model's chat templates is named default; give one with --chat-template");
  const std::optional<std::string> field = continued_field(variables);
  return field ? run_to_final_message(chosen->second, special_tokens_, variables, *field)
               : run(chosen->second, special_tokens_, variables);
}

}  // namespace isobit
