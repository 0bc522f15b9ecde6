// What OpenAI's completions and chat completions share, with vLLM's extensions.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "engine/engine.h"
#include "server/generation.h"
#include "server/request_fields.h"

namespace isobit::openai {

// The fields that both routes read alike. Each adds its own for length and logprobs to `request`.
struct Settings {
  Settings(const Engine& engine, const RequestFields& body, size_t prompts);

  Request request;  // all but the prompt
  std::optional<int> prompt_logprobs;
  bool streamed;
  bool usage_at_end;
  bool usage_in_every_chunk;
  bool return_token_ids;
  bool tokens_as_ids;
};

// Words everything but the inside of a choice.
class Envelope : public Reply {
 public:
  struct Names {
    std::string_view id_prefix;
    std::string_view whole;
    std::string_view chunk;
  };

  Envelope(const Engine& engine, Settings settings, Names names, std::span<const Request> requests);

  std::string whole(std::span<const Output> choices) final;
  std::string events(const Output& news) final;
  std::string last_events() final;
  std::string error_events(std::string_view message) final;

 protected:
  // Adds the route's own fields to a choice, and to the body or chunk around it.
  virtual void describe(const Output& output, bool is_first, Json& choice, Json& body) = 0;
  virtual bool opens_with_empty_chunk() const { return false; }
  virtual bool has_calls(int /*choice*/) const { return false; }

  const Engine& engine() const { return engine_; }
  const Settings& settings() const { return settings_; }

  std::string name_of(int32_t token) const;
  // Adds prompt_token_ids and prompt_logprobs, if they were asked for.
  void describe_prompt(const Output& first, Json& into) const;
  const std::vector<int32_t>& prompt_of(const Output& output) const;

 private:
  std::string chunk(const Output& news);
  Json start_body(std::string_view object) const;
  void add_choice(const Output& output, Json& body);
  Json usage() const;

  const Engine& engine_;
  Settings settings_;
  Names names_;
  std::string id_;
  int64_t created_;
  std::vector<std::vector<int32_t>> prompts_;
  std::vector<bool> started_;  // for each choice
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t completion_tokens_ = 0;
};

}  // namespace isobit::openai
