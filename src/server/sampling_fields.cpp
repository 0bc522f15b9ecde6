#include "server/sampling_fields.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/http.h"

namespace isobit {
namespace {

using Kind = Constraint::Kind;

constexpr int64_t kMaxChoices = 8192;
constexpr size_t kMaxCopiedEntries = 1 << 21;
constexpr size_t kMaxCopiedBytes = 64 << 20;

// Each field that is not implemented, with the values, besides null and empty ones, that ask for nothing.
constexpr std::string_view kUnimplemented = R"({
  "functions": [], "function_call": ["none", "auto"], "structural_tag": [], "modalities": [["text"]], "audio": [],
  "web_search_options": [], "suffix": [], "best_of": [1], "use_beam_search": [false], "length_penalty": [1],
  "bad_words": [], "allowed_token_ids": [], "stop_regex": [], "truncate_prompt_tokens": [], "prompt_embeds": [],
  "logits_processors": [], "custom_logit_processor": [], "chat_template": [], "lora_path": [],
  "thinking_token_budget": [], "typical_p": [1], "repeat_penalty": [1], "mirostat": [0], "separate_reasoning": [true],
  "image_data": [], "audio_data": [], "video_data": [], "input_embeds": [], "token_ids_logprob": [],
  "return_hidden_states": [false], "session_params": [], "background": [false], "truncation": ["disabled"],
  "mcp_servers": []
})";

using ConstraintField = std::pair<std::string_view, Kind>;
constexpr auto kStructuredOutputs = std::to_array<ConstraintField>({{"json", Kind::kJsonSchema},
                                                                    {"json_object", Kind::kJsonObject},
                                                                    {"regex", Kind::kRegex},
                                                                    {"choice", Kind::kChoice},
                                                                    {"grammar", Kind::kGrammar}});
// The older names in vLLM, and those in SGLang and llama.cpp.
constexpr auto kOtherConstraints = std::to_array<ConstraintField>({{"guided_json", Kind::kJsonSchema},
                                                                   {"guided_regex", Kind::kRegex},
                                                                   {"guided_choice", Kind::kChoice},
                                                                   {"guided_grammar", Kind::kGrammar},
                                                                   {"json_schema", Kind::kJsonSchema},
                                                                   {"regex", Kind::kRegex},
                                                                   {"ebnf", Kind::kGrammar},
                                                                   {"grammar", Kind::kGrammar}});

void refuse_unimplemented(const RequestFields& fields) {
  static const Json kHarmless = Json::parse(kUnimplemented);
  for (const auto& [key, harmless] : kHarmless.get_ref<const Json::object_t&>()) {
    const Json* value = fields.find(key);
    if (!value || value->empty() || *value == Json("")) continue;
    require(std::find(harmless.begin(), harmless.end(), *value) != harmless.end(),
            "{} is not implemented, and ignoring it would change the result; leave it out", fields.name_of(key));
  }
}

Constraint& add_constraint(Kind kind, std::string_view name, SamplingParams& sampling) {
  require(!sampling.constraint, "{} is the request's second constraint on the output; give only one", name);
  return sampling.constraint.emplace(Constraint{.kind = kind});
}

void read_constraint(const RequestFields& fields, const ConstraintField& field, SamplingParams& sampling) {
  const auto& [key, kind] = field;
  const Json* value = fields.find(key);
  if (!value || *value == Json("") || (kind == Kind::kJsonObject && !fields.required<bool>(key))) return;
  Constraint& constraint = add_constraint(kind, fields.name_of(key), sampling);
  if (kind == Kind::kChoice) {
    constraint.choices = fields.required<std::vector<std::string>>(key);
  } else if (kind == Kind::kJsonSchema && !value->is_string()) {
    constraint.text = to_text(fields.object(key).json());
  } else if (kind != Kind::kJsonObject) {
    constraint.text = fields.required<std::string>(key);
  }
}

void read_constraints(const RequestFields& fields, SamplingParams& sampling) {
  const RequestFields structured = fields.object("structured_outputs");
  refuse_unimplemented(structured);
  for (const ConstraintField& field : kStructuredOutputs) read_constraint(structured, field, sampling);
  for (const ConstraintField& field : kOtherConstraints) read_constraint(fields, field, sampling);
  read_response_format(fields.object("response_format"), sampling);
}

std::map<int32_t, float> read_logit_bias(const RequestFields& biases) {
  std::map<int32_t, float> by_id;
  for (const auto& [key, bias] : biases.json().get_ref<const Json::object_t&>()) {
    int32_t id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    require(error == std::errc() && end == key.data() + key.size(),
            "the keys of logit_bias are token ids, not '{:.40}'", key);
    by_id[id] = read_as<float>(bias, biases.name_of(key));
  }
  return by_id;
}

SamplingParams read_sampling(const RequestFields& fields, SamplingParams sampling) {
  const auto read = [&]<typename T>(std::string_view key, T& member) {
    if (fields.find(key)) member = fields.required<T>(key);
  };
  read("n", sampling.n);
  read("min_tokens", sampling.min_tokens);
  read("temperature", sampling.temperature);
  read("top_p", sampling.top_p);
  read("top_k", sampling.top_k);
  read("min_p", sampling.min_p);
  read("presence_penalty", sampling.presence_penalty);
  read("frequency_penalty", sampling.frequency_penalty);
  read("repetition_penalty", sampling.repetition_penalty);
  read("stop_token_ids", sampling.stop_token_ids);
  read("ignore_eos", sampling.ignore_eos);
  read("include_stop_str_in_output", sampling.include_stop_str_in_output);
  read("no_stop_trim", sampling.include_stop_str_in_output);
  read("skip_special_tokens", sampling.skip_special_tokens);
  read("detokenize", sampling.detokenize);
  if (const auto seed = fields.get<int64_t>("seed")) sampling.seed = seed;
  if (const Json* stop = fields.find("stop"); stop && stop->is_string()) {
    sampling.stop = {stop->get<std::string>()};
  } else {
    read("stop", sampling.stop);
  }
  if (fields.find("logit_bias")) sampling.logit_bias = read_logit_bias(fields.object("logit_bias"));
  return sampling;
}

}  // namespace

void check_servable(const Engine& engine, const RequestFields& fields) {
  const std::string& served = engine.info().model_name;
  if (const auto model = fields.get<std::string>("model"); model && !model->empty() && *model != served) {
    throw HttpError(404, fmt::format("the model '{:.200}' does not exist; this server has '{}'", *model, served));
  }
  refuse_unimplemented(fields);
}

Request read_request(const Engine& engine, const RequestFields& fields) {
  Request request{.sampling = read_sampling(fields, engine.info().default_sampling),
                  .priority = fields.get<int>("priority").value_or(0),
                  .cache_salt = fields.get<std::string>("cache_salt").value_or("")};
  require(request.sampling.n >= 1, "n must be at least 1, not {}", request.sampling.n);
  request.sampling.detokenize &= engine.info().has_tokenizer;
  read_constraints(fields, request.sampling);
  return request;
}

bool is_streamed(const RequestFields& body) { return body.get<bool>("stream").value_or(false); }

void check_copies(const Request& request, size_t prompts) {
  const SamplingParams& sampling = request.sampling;
  const int64_t choices = static_cast<int64_t>(prompts) * sampling.n;
  require(choices <= kMaxChoices, "the prompts times n come to {} choices, over the limit of {}; split the request",
          choices, kMaxChoices);
  size_t entries = sampling.logit_bias.size() + sampling.stop_token_ids.size() + sampling.stop.size();
  size_t bytes = request.cache_salt.size();
  for (const std::string& stop : sampling.stop) entries += stop.size();
  if (sampling.constraint) {
    entries += sampling.constraint->choices.size();
    bytes += sampling.constraint->text.size();
    for (const std::string& choice : sampling.constraint->choices) bytes += choice.size();
  }
  require(prompts * entries <= kMaxCopiedEntries && prompts * bytes <= kMaxCopiedBytes,
          "the stops, biases, salt and constraint are too long to repeat for {} prompts; split the request", prompts);
}

void read_response_format(const RequestFields& format, SamplingParams& sampling) {
  if (format.json().empty()) return;
  const auto type = format.required<std::string>("type");
  if (type == "text") return;
  require(type == "json_object" || type == "json_schema", "{} must be text, json_object or json_schema, not '{:.40}'",
          format.name_of("type"), type);
  Constraint& constraint = add_constraint(Kind::kJsonObject, format.name_of("type"), sampling);
  const RequestFields holder = format.find("json_schema") ? format.object("json_schema") : format;
  if (type == "json_object" && !holder.find("schema")) return;
  constraint.kind = Kind::kJsonSchema;
  constraint.text = to_text(RequestFields(holder.at("schema"), holder.name_of("schema")).json());
}

std::span<const Json> split_prompts(const RequestFields& body, std::string_view key) {
  const Json& prompt = body.at(key);
  require(prompt.is_string() || prompt.is_array(), "{} must be a text, a list of token ids, or a list of either", key);
  require(!prompt.empty(), "{} is an empty list", key);
  if (prompt.is_string() || prompt.front().is_number()) return {&prompt, 1};
  return prompt.get_ref<const Json::array_t&>();
}

std::vector<int32_t> encode_prompt(const Engine& engine, const Json& text_or_ids, bool add_special_tokens) {
  if (!text_or_ids.is_string()) return read_as<std::vector<int32_t>>(text_or_ids, "the prompt");
  std::vector<int32_t> ids = engine.encode(text_or_ids.get_ref<const std::string&>(), add_special_tokens);
  if (add_special_tokens && ids.size() >= 2 && ids[0] == ids[1]) {
    const std::vector<int32_t> added = engine.encode("");
    if (!added.empty() && added.front() == ids[0]) ids.erase(ids.begin());
  }
  return ids;
}

}  // namespace isobit
