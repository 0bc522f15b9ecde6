// Turns a conversation into a prompt, as transformers' apply_chat_template does.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "base/json.h"

namespace isobit {

class ChatTemplate {
 public:
  using Strings = std::map<std::string, std::string>;

  // Reads `override_file`, or else `source`: a GGUF file, or a folder's first of chat_template.jinja,
  // chat_template.json and tokenizer_config.json. Null if there is none.
  static std::unique_ptr<ChatTemplate> load(const std::filesystem::path& source,
                                            const std::filesystem::path& override_file = {});

  // `sources` holds Jinja by name: "default", and "tool_use" if requests with tools have their own. `special_tokens`
  // holds bos_token and the like.
  ChatTemplate(const Strings& sources, Strings special_tokens);
  ~ChatTemplate();

  // Thread-safe. `variables` is an object: messages, and any of tools, add_generation_prompt, continue_final_message
  // and the template's own switches.
  std::string render(const Json& variables) const;

 private:
  struct Programs;

  std::unique_ptr<Programs> programs_;
  Strings special_tokens_;
};

}  // namespace isobit
