#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/openai.h"
#include "server/protocols.h"
#include "server/sampling_fields.h"
#include "server/wording.h"

namespace isobit::openai {
namespace {

constexpr int kDefaultMaxTokens = 16;

int64_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// The columns of a choice's `logprobs`.
struct Columns {
  Json tokens = Json::array();
  Json logprobs = Json::array();
  Json alternatives = Json::array();
  Json offsets = Json::array();
};

class CompletionReply final : public Envelope {
 public:
  // `echoes` has a text for each prompt, or none.
  CompletionReply(const Engine& engine, const Settings& settings, std::span<const Request> requests,
                  std::vector<std::string> echoes, bool has_logprobs)
      : Envelope(engine, settings, {"cmpl-", "text_completion", "text_completion"}, requests),
        echoes_(std::move(echoes)),
        has_logprobs_(has_logprobs),
        offsets_(requests.size() * settings.request.sampling.n) {}

 private:
  void describe(const Output& output, bool is_first, Json& choice, Json& /*body*/) override {
    const std::string* echo =
        is_first && !echoes_.empty() ? &echoes_[output.choice / settings().request.sampling.n] : nullptr;
    choice["text"] = echo ? *echo + output.text : output.text;
    choice["logprobs"] = has_logprobs_ ? logprobs(output, echo) : Json();
    if (is_first) describe_prompt(output, choice);
  }

  Json logprobs(const Output& output, const std::string* echo) {
    Columns columns;
    int64_t& offset = offsets_[output.choice];
    if (echo) {
      add_unscored(prompt_of(output).front(), offset, columns);
      // A BOS that the tokenizer added takes no room in the text.
      if (offset > 0 && !echo->starts_with(engine().token_bytes(prompt_of(output).front()))) offset = 0;
      for (const OutputToken& token : output.prompt_tokens) add(token, offset, columns);
      offset = count_characters(*echo);
    }
    for (const OutputToken& token : output.tokens) add(token, offset, columns);
    Json result = object_with_room(4);
    result["tokens"] = std::move(columns.tokens);
    result["token_logprobs"] = std::move(columns.logprobs);
    result["top_logprobs"] = std::move(columns.alternatives);
    result["text_offset"] = std::move(columns.offsets);
    return result;
  }

  void add_unscored(int32_t id, int64_t& offset, Columns& columns) const {
    columns.tokens.push_back(name_of(id));
    columns.logprobs.emplace_back();
    columns.alternatives.emplace_back();
    columns.offsets.push_back(offset);
    if (engine().info().has_tokenizer) offset += count_characters(engine().token_bytes(id));
  }

  void add(const OutputToken& token, int64_t& offset, Columns& columns) const {
    add_unscored(token.id, offset, columns);
    columns.logprobs.back() = logprob_number(token.logprob);
    Json& alternatives = columns.alternatives.back() = object_with_room(token.top.size() + 1);
    alternatives.emplace(name_of(token.id), logprob_number(token.logprob));
    for (int i = 0; i < std::min<int>(settings().request.sampling.logprobs, token.top.size()); ++i) {
      alternatives.emplace(name_of(token.top[i].id), logprob_number(token.top[i].logprob));
    }
  }

  std::vector<std::string> echoes_;
  bool has_logprobs_;
  std::vector<int64_t> offsets_;  // characters so far in each choice
};

}  // namespace

Order complete(const Engine& engine, const RequestFields& body) {
  const std::span<const Json> prompts = split_prompts(body, "prompt");
  const bool echo = body.get<bool>("echo").value_or(false);
  const bool add_special_tokens = body.get<bool>("add_special_tokens").value_or(true);
  const std::optional<int> logprobs = body.get<int>("logprobs");
  Settings settings(engine, body, prompts.size());
  SamplingParams& sampling = settings.request.sampling;
  sampling.max_tokens = body.json().contains("max_tokens") ? body.get<int>("max_tokens") : kDefaultMaxTokens;
  sampling.logprobs = logprobs.value_or(0);
  if (echo && logprobs) sampling.prompt_logprobs = std::max(*logprobs, settings.prompt_logprobs.value_or(0));

  Order order;
  std::vector<std::string> echoes;
  for (const Json& prompt : prompts) {
    Request& request = order.requests.emplace_back(settings.request);
    request.prompt = encode_prompt(engine, prompt, add_special_tokens);
    if (!echo) continue;
    echoes.push_back(prompt.is_string()    ? prompt.get<std::string>()
                     : sampling.detokenize ? engine.decode(request.prompt)
                                           : "");
  }
  order.reply =
      std::make_unique<CompletionReply>(engine, settings, order.requests, std::move(echoes), logprobs.has_value());
  return order;
}

}  // namespace isobit::openai
