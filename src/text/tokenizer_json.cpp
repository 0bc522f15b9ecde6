#include "text/tokenizer_json.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/error.h"
#include "text/bpe/regex.h"
#include "text/tokenizer_files.h"

namespace isobit {
namespace {

using Kind = TextStep::Kind;
using Match = TextStep::Match;

// Null if absent.
const Json& field(const Json& object, const char* name) {
  static const Json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

bool flag(const Json& object, const char* name, bool otherwise = false) {
  const Json& value = field(object, name);
  return value.is_null() ? otherwise : value.get<bool>();
}

std::string text(const Json& object, const char* name, const std::string& otherwise = "") {
  const Json& value = field(object, name);
  return value.is_null() ? otherwise : value.get<std::string>();
}

// The components of a stage in order, with any Sequence (whose list is the field `list`) opened up.
std::vector<const Json*> components(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  if (text(stage, "type") != "Sequence") return {&stage};
  std::vector<const Json*> flat;
  for (const Json& item : stage.at(list)) std::ranges::copy(components(item, list), std::back_inserter(flat));
  return flat;
}

[[noreturn]] void refuse(std::string_view stage, const Json& component) {
  fail("the {} {} is not supported", stage, text(component, "type"));
}

std::string read_pattern(const Json& component) {
  const Json& pattern = component.at("pattern");
  return pattern.contains("String") ? Regex::escape(text(pattern, "String")) : pattern.at("Regex").get<std::string>();
}

TextStep read_normalizer(const Json& component) {
  const std::string type = text(component, "type");
  if (type == "NFC") return {.kind = Kind::kNfc};
  if (type == "NFKC") return {.kind = Kind::kNfkc};
  if (type == "Prepend") return {.kind = Kind::kPrepend, .text = text(component, "prepend")};
  if (type != "Replace") refuse("normalizer", component);
  return {.kind = Kind::kReplace, .pattern = read_pattern(component), .text = text(component, "content")};
}

Match read_behavior(const std::string& behavior) {
  if (behavior == "Isolated") return Match::kIsolated;
  if (behavior == "Removed") return Match::kRemoved;
  if (behavior == "MergedWithPrevious") return Match::kMergedWithPrevious;
  if (behavior == "MergedWithNext") return Match::kMergedWithNext;
  require(behavior == "Contiguous", "the Split behavior {} is not supported", behavior);
  return Match::kContiguous;
}

// When Metaspace puts a mark before the text: "always", "first" or "never".
std::string prepend_scheme(const Json& metaspace) {
  const std::string mark = text(metaspace, "replacement");
  require(mark == kSpaceMark, "Metaspace with the replacement '{}' is not supported", mark);
  return flag(metaspace, "add_prefix_space", true) ? text(metaspace, "prepend_scheme", "always") : "never";
}

void add_metaspace(const std::string& scheme, std::vector<TextStep>& steps) {
  const std::string mark(kSpaceMark);
  steps.push_back({.kind = Kind::kReplace, .pattern = " ", .text = mark});
  if (scheme == "never") return;
  steps.push_back({.kind = scheme == "first" ? Kind::kEnsureFirstPrefix : Kind::kEnsurePrefix, .text = mark});
}

void add_byte_level(const Json& settings, std::vector<TextStep>& steps) {
  if (flag(settings, "add_prefix_space")) steps.push_back({.kind = Kind::kEnsurePrefix, .text = " "});
  if (flag(settings, "use_regex", true)) steps.push_back({.pattern = kGpt2Pattern});
}

void read_pre_tokenizer(const Json& component, TokenizerSpec& spec) {
  const std::string type = text(component, "type");
  std::vector<TextStep>& steps = spec.pre_tokenizers;
  require(!spec.byte_level, "the pre-tokenizer {} is not supported after ByteLevel", type);
  if (type == "Split") {
    steps.push_back({.pattern = read_pattern(component),
                     .match = read_behavior(text(component, "behavior")),
                     .invert = flag(component, "invert")});
  } else if (type == "Digits") {
    steps.push_back({.pattern = flag(component, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)"});
  } else if (type == "Metaspace") {
    add_metaspace(prepend_scheme(component), steps);
    if (flag(component, "split", true)) {
      steps.push_back({.pattern = std::string(kSpaceMark), .match = Match::kMergedWithNext});
    }
  } else if (type == "ByteLevel") {
    add_byte_level(component, steps);
    spec.byte_level = true;
  } else {
    refuse("pre-tokenizer", component);
  }
}

// How tokens read as bytes follows from the model, so a decoder need only agree with it.
void read_decoder(const Json& component, TokenizerSpec& spec) {
  const std::string type = text(component, "type");
  if (spec.byte_level != (type == "ByteLevel")) refuse("decoder", component);
  if (type == "Metaspace") {
    spec.strips_leading_space = prepend_scheme(component) != "never";
  } else if (type == "Strip") {
    const int start = component.at("start");
    if (text(component, "content") != " " || start > 1 || component.at("stop") != 0) refuse("decoder", component);
    spec.strips_leading_space = start == 1;
  } else if (type == "Replace") {
    if (read_pattern(component) != kSpaceMark || text(component, "content") != " ") refuse("decoder", component);
  } else if (type != "ByteLevel" && type != "ByteFallback" && type != "Fuse") {
    refuse("decoder", component);
  }
}

void read_post_processor(const Json& component, TokenizerSpec& spec) {
  const std::string type = text(component, "type");
  if (type == "ByteLevel") return;  // It changes only offsets.
  if (type != "TemplateProcessing") refuse("post-processor", component);
  std::vector<int32_t> prefix;
  std::vector<int32_t>* side = &prefix;
  for (const Json& item : component.at("single")) {
    if (item.contains("Sequence")) {
      side = &spec.suffix_ids;
      continue;
    }
    const Json& token = component.at("special_tokens").at(text(item.at("SpecialToken"), "id"));
    for (const Json& id : token.at("ids")) side->push_back(checked_token_id(id));
  }
  spec.prefix_ids.insert(spec.prefix_ids.begin(), prefix.begin(), prefix.end());
}

std::optional<int32_t> find_in_vocabulary(const TokenizerSpec& spec, const std::string& token) {
  const auto found = std::ranges::find(spec.vocabulary, token);
  if (found == spec.vocabulary.end()) return std::nullopt;
  return found - spec.vocabulary.begin();
}

void read_model(const Json& model, TokenizerSpec& spec) {
  if (text(model, "type", "BPE") != "BPE") refuse("model", model);
  require(!spec.vocabulary.empty(), "tokenizer.json has no BPE vocabulary");
  for (const char* option : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    require(text(model, option).empty(), "BPE with {} is not supported", option);
  }
  require(field(model, "dropout").is_null() || model["dropout"] == 0, "BPE with dropout is not supported");
  spec.byte_fallback = flag(model, "byte_fallback");
  spec.ignore_merges = flag(model, "ignore_merges");
  spec.fuse_unknown = flag(model, "fuse_unk");
  if (const std::string unknown = text(model, "unk_token"); !unknown.empty()) {
    spec.unknown_id = find_in_vocabulary(spec, unknown);
  }
}

// The config may add tokens to the file's, and what it names is special.
void read_added_tokens(const Json& file, const Json& config, TokenizerSpec& spec) {
  std::unordered_map<std::string, AddedToken> tokens;
  auto next_id = static_cast<int32_t>(spec.vocabulary.size());
  const auto add = [&](int64_t id, const Json& entry) {
    const bool special = flag(entry, "special");
    AddedToken token{.id = checked_token_id(id),
                     .content = text(entry, "content"),
                     .special = special,
                     .normalized = flag(entry, "normalized", !special),
                     .single_word = flag(entry, "single_word"),
                     .lstrip = flag(entry, "lstrip"),
                     .rstrip = flag(entry, "rstrip")};
    next_id = std::max(next_id, token.id + 1);
    tokens[token.content] = token;
  };
  const auto mark_special = [&](const std::string& content) {
    const auto [entry, is_new] = tokens.try_emplace(content);
    AddedToken& token = entry->second;
    if (is_new) {
      const std::optional<int32_t> id = find_in_vocabulary(spec, content);
      token = {.id = id ? *id : next_id++, .content = content};
    }
    token.special = true;
    return token.id;
  };

  for (const Json& entry : field(file, "added_tokens")) add(entry.at("id"), entry);
  for (const auto& entry : field(config, "added_tokens_decoder").items()) {
    int64_t id = -1;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), id);
    add(id, entry.value());
  }
  for (const auto& [name, content] : named_tokens(config)) {
    if (content.empty()) continue;
    const int32_t id = mark_special(content);
    if (name == "eos_token") spec.eos_id = id;
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& entry : field(config, list)) {
      const std::string content = entry.is_string() ? entry.get<std::string>() : text(entry, "content");
      if (!tokens.contains(content)) mark_special(content);
    }
  }
  for (auto& [content, token] : tokens) spec.added_tokens.push_back(std::move(token));
}

// These classes of transformers keep only the file's vocabulary, merges and post-processor. Those of Gemma and Qwen2
// rebuild what their files say anyway. A class is ignored if it cannot read the vocabulary, as in DeepSeek's distills.
void apply_class(const Json& config, TokenizerSpec& spec) {
  const std::string name = tokenizer_class(config);
  const bool is_gpt2 = name == "GPT2Tokenizer" && spec.byte_level;
  const bool is_llama = name == "LlamaTokenizer" && !spec.byte_level;
  if (!is_gpt2 && !is_llama) return;
  spec.normalizers.clear();
  spec.pre_tokenizers.clear();
  spec.unknown_id.reset();
  spec.ignore_merges = false;
  spec.byte_fallback = is_llama;
  if (is_gpt2) return add_byte_level(config, spec.pre_tokenizers);
  spec.strips_leading_space = flag(config, "add_prefix_space", true);
  const char* scheme = flag(config, "legacy") ? "always" : "first";
  add_metaspace(spec.strips_leading_space ? scheme : "never", spec.pre_tokenizers);
}

}  // namespace

TokenizerSpec read_tokenizer_json(const std::filesystem::path& folder) {
  TokenizerSpec spec;
  const Json file = read_tokenizer_file(folder / "tokenizer.json", spec);
  const Json config = read_tokenizer_config(folder);
  try {
    read_model(file.at("model"), spec);
    for (const Json* item : components(field(file, "normalizer"), "normalizers")) {
      spec.normalizers.push_back(read_normalizer(*item));
    }
    for (const Json* item : components(field(file, "pre_tokenizer"), "pretokenizers")) read_pre_tokenizer(*item, spec);
    for (const Json* item : components(field(file, "post_processor"), "processors")) read_post_processor(*item, spec);
    for (const Json* item : components(field(file, "decoder"), "decoders")) read_decoder(*item, spec);
    read_added_tokens(file, config, spec);
    apply_class(config, spec);
  } catch (const Json::exception& error) {
    fail("tokenizer.json or tokenizer_config.json is malformed: {}", error.what());
  }
  return spec;
}

}  // namespace isobit
