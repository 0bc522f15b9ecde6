// The one form of a chat, which each protocol maps onto, and its way to a prompt.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "engine/engine.h"
#include "server/request_fields.h"
#include "text/parsing/chat_format.h"
#include "text/parsing/output_parser.h"

namespace isobit {

struct Conversation {
  enum class ToolChoice : uint8_t { kNone, kAuto, kRequired };

  // Returns the message, which has the shape that chat templates expect.
  Json& add(std::string_view role, std::string content);
  // These two add to the last message.
  void extend(std::string_view field, std::string_view line);
  void add_call(std::string_view id, std::string_view name, Json arguments);
  void add_tool_result(std::string_view call_id, std::string content);
  // `function` has a name, and perhaps a description and a schema.
  void add_tool(const RequestFields& function);
  // Reads tools, tool_choice and parallel_tool_calls, in the shape of either of OpenAI's APIs.
  void read_openai_tools(const RequestFields& body);
  void set_effort(const std::string& effort);

  Json messages = Json::array();
  Json tools = Json::array();
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::optional<std::string> named_tool;  // the one that kRequired requires
  bool parallel_calls = true;
  bool opens_turn = true;
  bool continues = false;
  Json variables = Json::object();  // the template's own
};

class Prompter {
 public:
  // `defaults` are template variables, which a conversation may override.
  Prompter(const Engine& engine, Json defaults);

  std::vector<int32_t> encode(const Conversation& conversation) const;
  // Sets the request's prompt and completes its constraint. Returns how to read the reply.
  OutputFormat prepare(const Conversation& conversation, Request& request) const;

  const ChatFormat& format() const { return format_; }

 private:
  Constraint::Thinking thinking_of(const Conversation& conversation, std::span<const int32_t> prompt) const;

  const Engine& engine_;
  Json defaults_;
  ChatFormat format_;
};

// The role of a message. Most templates would drop or refuse `developer`, so it becomes `system`.
std::string read_role(const RequestFields& message);

// Puts a line break between the two, unless `text` is empty.
void append_line(std::string& text, std::string_view line);

// The text of a part of a message. Images and the like are refused.
std::string read_text_part(const RequestFields& part);
// A string, or text parts, which are joined because many templates take only a string. Empty if absent.
std::string read_text_content(const RequestFields& holder, std::string_view key);

// Feeds the parser an event of the engine.
std::vector<Piece> parse_output(OutputParser& parser, const Output& news);

}  // namespace isobit
