// SGLang's /generate. Each event repeats all of a choice so far, so a choice is kept as JSON text that only grows.
#include <algorithm>
#include <utility>

#include "server/protocols.h"
#include "server/sampling_fields.h"
#include "server/wording.h"

namespace isobit::sglang {
namespace {

constexpr int kDefaultMaxTokens = 128;

struct LogprobSettings {
  bool wanted;
  int start;  // the first position of the prompt to list; -1 is its last
  int alternatives;
  bool with_text;
};

void append_item(std::string& list, std::string_view item) {
  if (!list.empty()) list += ',';
  list += item;
}

// The insides of two JSON lists.
struct Logprobs {
  std::string tokens;
  std::string alternatives;
};

struct Choice {
  std::string id;
  std::shared_ptr<const std::vector<int32_t>> prompt;
  std::string text;  // escaped
  std::string ids;
  int64_t tokens = 0;
  int32_t last_token = 0;
  Logprobs input;
  Logprobs output;
};

class GenerateReply final : public Reply {
 public:
  GenerateReply(const Engine& engine, LogprobSettings logprobs, std::vector<Choice> choices, bool is_batch)
      : engine_(engine), logprobs_(logprobs), choices_(std::move(choices)), is_batch_(is_batch) {}

  std::string whole(std::span<const Output> choices) override {
    std::string answers;
    for (const Output& output : choices) append_item(answers, describe(output));
    return is_batch_ ? fmt::format("[{}]", answers) : answers;
  }

  std::string events(const Output& news) override { return data_event(describe(news)); }
  std::string last_events() override { return data_event("[DONE]"); }
  std::string error_events(std::string_view message) override {
    return data_event(error_body(500, message)) + last_events();
  }

 private:
  std::string describe(const Output& news) {
    Choice& choice = choices_[news.choice];
    absorb(news, choice);
    std::string extras;
    if (logprobs_.wanted) {
      extras += fmt::format(R"(,"input_token_logprobs":[{}],"output_token_logprobs":[{}])", choice.input.tokens,
                            choice.output.tokens);
    }
    if (logprobs_.alternatives > 0) {
      extras += fmt::format(R"(,"input_top_logprobs":[{}],"output_top_logprobs":[{}])", choice.input.alternatives,
                            choice.output.alternatives);
    }
    if (news.finish) {
      extras +=
          fmt::format(R"(,"e2e_latency":{})", std::chrono::duration<double>(Metrics::Clock::now() - start_).count());
    }
    return fmt::format(R"({{"index":{},"text":"{}","output_ids":[{}],"meta_info":{{"id":{},"finish_reason":{},)"
                       R"("prompt_tokens":{},"completion_tokens":{},"cached_tokens":{}{}}}}})",
                       news.choice, choice.text, choice.ids, to_text(choice.id), to_text(finish_reason(news, choice)),
                       choice.prompt->size(), choice.tokens, news.cached_tokens, extras);
  }

  void absorb(const Output& news, Choice& choice) const {
    const std::string quoted = to_text(news.text);
    choice.text.append(quoted, 1, quoted.size() - 2);
    if (logprobs_.wanted && choice.input.tokens.empty()) list_prompt(news, choice);
    for (const OutputToken& token : news.tokens) {
      append_item(choice.ids, std::to_string(token.id));
      if (logprobs_.wanted) list_token(token, choice.output);
      ++choice.tokens;
      choice.last_token = token.id;
    }
  }

  // The first token listed has no logprob, wherever the list starts.
  void list_prompt(const Output& first, Choice& choice) const {
    const size_t last = choice.prompt->size() - 1;
    const size_t start = logprobs_.start < 0 ? last : std::min<size_t>(logprobs_.start, last);
    choice.input = {entry(nullptr, (*choice.prompt)[start]), "null"};
    for (size_t i = start; i < first.prompt_tokens.size(); ++i) list_token(first.prompt_tokens[i], choice.input);
  }

  void list_token(const OutputToken& token, Logprobs& lists) const {
    append_item(lists.tokens, entry(logprob_number(token.logprob), token.id));
    std::string alternatives;
    for (const auto& [id, logprob] : token.top) append_item(alternatives, entry(logprob_number(logprob), id));
    append_item(lists.alternatives, fmt::format("[{}]", alternatives));
  }

  std::string entry(Json logprob, int32_t id) const {
    return to_text(Json::array({std::move(logprob), id, logprobs_.with_text ? Json(token_name(engine_, id)) : Json()}));
  }

  static Json finish_reason(const Output& news, const Choice& choice) {
    if (!news.finish) return nullptr;
    Json reason = {{"type", finish_name(*news.finish)}};
    if (news.finish == FinishReason::kLength) reason["length"] = choice.tokens;
    if (news.finish == FinishReason::kStop) {
      reason["matched"] = news.stop_string ? Json(*news.stop_string) : Json(choice.last_token);
    }
    return reason;
  }

  const Engine& engine_;
  LogprobSettings logprobs_;
  std::vector<Choice> choices_;
  bool is_batch_;
  Metrics::Clock::time_point start_ = Metrics::Clock::now();
};

LogprobSettings read_logprobs(const RequestFields& body) {
  if (!body.get<bool>("return_logprob").value_or(false)) return {.wanted = false, .start = -1, .alternatives = 0};
  return {.wanted = true,
          .start = body.get<int>("logprob_start_len").value_or(-1),
          .alternatives = body.get<int>("top_logprobs_num").value_or(0),
          .with_text = body.get<bool>("return_text_in_logprobs").value_or(false)};
}

Request read_settings(const Engine& engine, const RequestFields& body, const RequestFields& fields,
                      const LogprobSettings& logprobs) {
  check_servable(engine, fields);
  Request request = read_request(engine, fields);
  SamplingParams& sampling = request.sampling;
  sampling.max_tokens =
      fields.json().contains("max_new_tokens") ? fields.get<int>("max_new_tokens") : kDefaultMaxTokens;
  sampling.min_tokens = fields.get<int>("min_new_tokens").value_or(sampling.min_tokens);
  if (const auto seed = fields.get<int64_t>("sampling_seed")) sampling.seed = seed;
  sampling.logprobs = logprobs.alternatives;
  if (logprobs.start >= 0) sampling.prompt_logprobs = logprobs.alternatives;
  request.priority = -std::max(body.get<int>("priority").value_or(0), -INT32_MAX);  // in SGLang, higher goes first
  for (const std::string_view key : {"cache_salt", "extra_key"}) {
    if (const auto salt = body.get<std::string>(key)) request.cache_salt += fmt::format("{}:{}", salt->size(), *salt);
  }
  return request;
}

// A field that has one value for all the prompts, or a list with one for each.
bool is_per_prompt(const RequestFields& body, std::string_view key, size_t prompts) {
  const Json* value = body.find(key);
  if (!value || !value->is_array()) return false;
  require(value->size() == prompts, "{} has {} items, but there are {} prompts", key, value->size(), prompts);
  return true;
}

std::string read_id(const RequestFields& body, size_t prompt, size_t prompts) {
  constexpr size_t kMaxIdBytes = 1024;
  std::string id = is_per_prompt(body, "rid", prompts) ? read_as<std::string>(body.at("rid")[prompt], "each rid")
                                                       : body.get<std::string>("rid").value_or(new_id(""));
  require(id.size() <= kMaxIdBytes, "rid is longer than {} bytes", kMaxIdBytes);
  return id;
}

}  // namespace

Order generate(const Engine& engine, const RequestFields& body) {
  require(!body.find("text") != !body.find("input_ids"), "give either text or input_ids");
  require(!body.get<bool>("return_routed_experts").value_or(false),
          "return_routed_experts is not implemented for /generate; use /v1/completions");
  const std::string_view key = body.find("text") ? "text" : "input_ids";
  const std::span<const Json> prompts = split_prompts(body, key);
  const LogprobSettings logprobs = read_logprobs(body);
  const std::vector<RequestFields> settings = is_per_prompt(body, "sampling_params", prompts.size())
                                                  ? body.objects("sampling_params")
                                                  : std::vector{body.object("sampling_params")};
  Order order;
  std::vector<Choice> choices;
  Request unprompted;
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (i < settings.size()) {
      unprompted = read_settings(engine, body, settings[i], logprobs);
      check_copies(unprompted, prompts.size());
    }
    Request& request = order.requests.emplace_back(unprompted);
    request.prompt = encode_prompt(engine, prompts[i]);
    choices.insert(choices.end(), request.sampling.n,
                   {read_id(body, i, prompts.size()), std::make_shared<std::vector<int32_t>>(request.prompt)});
  }
  const bool is_batch = choices.size() > 1 || prompts.data() != &body.at(key);
  order.reply = std::make_unique<GenerateReply>(engine, logprobs, std::move(choices), is_batch);
  return order;
}

std::string error_body(int /*status*/, std::string_view message) {
  return to_text({{"error", {{"message", message}}}});
}

}  // namespace isobit::sglang
