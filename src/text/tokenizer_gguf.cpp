#include "text/tokenizer_gguf.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <ranges>

#include "base/error.h"
#include "text/unicode.h"

namespace isobit {
namespace {

using Kind = TextStep::Kind;

constexpr std::string_view kRemedy = "name the original model with --tokenizer";

using Names = std::pair<const char*, const char*>;
constexpr Names kVariables[] = {
    {"bos", "bos_token"}, {"eos", "eos_token"}, {"unknown", "unk_token"}, {"padding", "pad_token"}};
constexpr Names kTemplateKeys[] = {{"default", "tokenizer.chat_template"},
                                   {"tool_use", "tokenizer.chat_template.tool_use"}};

// What the tokenizer.json of these models holds. GGUF keeps only a name for it.
struct PreTokenizer {
  std::vector<std::string> patterns;
  bool nfc = false;
  bool is_tiktoken = false;  // takes known words whole, and adds a BOS unless the file says otherwise
};

const std::map<std::string_view, PreTokenizer>& pre_tokenizers() {
  static const auto table = [] {
    const std::string endings = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|)";
    const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
    const PreTokenizer llama3{
        .patterns = {endings + R"([^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces},
        .is_tiktoken = true};
    const PreTokenizer qwen2{
        .patterns = {endings + R"([^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces}, .nfc = true};
    const PreTokenizer qwen35{
        .patterns = {endings + R"([^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces},
        .nfc = true};
    const PreTokenizer tekken{
        .patterns = {fmt::format(R"({0}?{1}*{2}+|{0}?{1}+{2}*|{3}{4})", R"([^\r\n\p{L}\p{N}])",
                                 R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
                                 R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*)", spaces)},
        .is_tiktoken = true};
    return std::map<std::string_view, PreTokenizer>{{"llama-bpe", llama3},
                                                    {"llama3", llama3},
                                                    {"llama-v3", llama3},
                                                    {"smaug-bpe", {.patterns = llama3.patterns}},
                                                    {"qwen2", qwen2},
                                                    {"deepseek-r1-qwen", qwen2},
                                                    {"qwen35", qwen35},
                                                    {"tekken", tekken},
                                                    {"gpt-2", {.patterns = {kGpt2Pattern}}},
                                                    {"smollm", {.patterns = {R"(\p{N})", kGpt2Pattern}}}};
  }();
  return table;
}

bool is_sentencepiece(const GgufFile& file) { return file.text("tokenizer.ggml.model") == "llama"; }

const PreTokenizer* find_pre_tokenizer(const GgufFile& file) {
  const auto found = pre_tokenizers().find(file.text("tokenizer.ggml.pre").value_or(""));
  return found == pre_tokenizers().end() ? nullptr : &found->second;
}

bool adds_bos(const GgufFile& file) {
  const PreTokenizer* pre = find_pre_tokenizer(file);
  const bool by_default = is_sentencepiece(file) || (pre != nullptr && pre->is_tiktoken);
  return file.number("tokenizer.ggml.add_bos_token").value_or(by_default) != 0 && file.token_id("bos");
}

std::vector<double> per_token(const GgufFile& file, const char* key, size_t tokens, double otherwise) {
  std::vector<double> values = file.numbers(key);
  if (values.empty()) values.assign(tokens, otherwise);
  if (values.size() != tokens)
    file.fail_damaged(fmt::format("{} has {} items for {} tokens", key, values.size(), tokens));
  return values;
}

void read_byte_level(const GgufFile& file, TokenizerSpec& spec) {
  const PreTokenizer* pre = find_pre_tokenizer(file);
  require(pre != nullptr, "{}: the pre-tokenizer {:?} is not one of {}; {}", file.path(),
          excerpt(file.text("tokenizer.ggml.pre").value_or("")), fmt::join(std::views::keys(pre_tokenizers()), ", "),
          kRemedy);
  spec.byte_level = true;
  spec.ignore_merges = pre->is_tiktoken;
  if (pre->nfc) spec.normalizers.push_back({.kind = Kind::kNfc});
  for (const std::string& pattern : pre->patterns) spec.pre_tokenizers.push_back({.pattern = pattern});
  for (const std::string_view merge : file.texts("tokenizer.ggml.merges")) {
    const size_t space = merge.find(' ', 1);
    if (space == std::string_view::npos) file.fail_damaged(fmt::format("the merge {:?} is no pair", excerpt(merge)));
    spec.merges.emplace_back(merge.substr(0, space), merge.substr(space + 1));
  }
  if (spec.merges.empty()) file.fail_damaged("its tokenizer has no merges");
}

// SentencePiece joins whichever neighbours make the token of the highest score, so each cut of a token is a merge.
void derive_merges(const GgufFile& file, const std::vector<double>& types, TokenizerSpec& spec) {
  // These bound the work, which is quadratic in a token's length.
  constexpr size_t kMaxTokenBytes = 256;
  constexpr size_t kMaxMerges = 1 << 22;
  const std::vector<double> scores = per_token(file, "tokenizer.ggml.scores", types.size(), 0);
  std::vector<int32_t> ids;
  boost::unordered_flat_set<std::string_view> pieces(types.size());
  for (int32_t id = 0; id < std::ssize(types); ++id) {
    if (types[id] != int{kNormalToken}) continue;
    ids.push_back(id);
    pieces.insert(spec.vocabulary[id]);
  }
  std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) { return scores[id]; });
  // A file made from tokenizer.json has one score throughout, and then the order of the ids is the best guide.
  const bool has_scores = !ids.empty() && scores[ids.front()] != scores[ids.back()];
  for (int32_t i = 0, rank = 0; i < std::ssize(ids); ++i) {
    if (!has_scores || (i > 0 && scores[ids[i]] != scores[ids[i - 1]])) rank = i;
    const std::string_view token = spec.vocabulary[ids[i]];
    require(token.size() <= kMaxTokenBytes && spec.merges.size() <= kMaxMerges,
            "{}: its tokenizer is past the limits of {} bytes in a token and {} merges", file.path(), kMaxTokenBytes,
            kMaxMerges);
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (!pieces.contains(token.substr(0, cut)) || !pieces.contains(token.substr(cut))) continue;
      spec.merges.emplace_back(token.substr(0, cut), token.substr(cut));
      spec.merge_ranks.push_back(rank);
    }
  }
}

void read_sentencepiece(const GgufFile& file, const std::vector<double>& types, TokenizerSpec& spec) {
  const std::string mark(kSpaceMark);
  spec.byte_fallback = true;
  spec.unknown_id = file.token_id("unknown");
  spec.normalizers.push_back({.kind = Kind::kReplace, .pattern = " ", .text = mark});
  spec.strips_leading_space = file.number("tokenizer.ggml.add_space_prefix") != 0;
  if (spec.strips_leading_space) spec.pre_tokenizers.push_back({.kind = Kind::kPrepend, .text = mark});
  // Gemma's runs of spaces are such tokens, and converters differ in how they spell them.
  for (AddedToken& token : spec.added_tokens) token.normalized = !token.special;
  derive_merges(file, types, spec);
}

std::vector<std::string_view> read_tokens(const GgufFile& file) {
  std::vector<std::string_view> tokens = file.texts("tokenizer.ggml.tokens");
  const std::string what = fmt::format("a token in {}", file.path());
  for (const std::string_view token : tokens) require_utf8(token, what);
  for (const auto& [name, variable] : kVariables) {
    if (!tokens.empty() && file.token_id(name) >= std::ssize(tokens)) {
      file.fail_damaged(fmt::format("its {} token is not in its vocabulary", name));
    }
  }
  return tokens;
}

}  // namespace

std::optional<TokenizerSpec> read_gguf_tokenizer(const GgufFile& file) {
  const std::string_view model = file.text("tokenizer.ggml.model").value_or("none");
  if (model == "none" || model == "no_vocab") return std::nullopt;
  require(model == "gpt2" || model == "llama", "{}: the tokenizer model {:?} is neither gpt2 nor llama; {}",
          file.path(), excerpt(model), kRemedy);
  const std::vector<std::string_view> tokens = read_tokens(file);
  if (tokens.empty()) file.fail_damaged("its tokenizer has no tokens");
  const std::vector<double> types = per_token(file, "tokenizer.ggml.token_type", tokens.size(), int{kNormalToken});

  TokenizerSpec spec{.eos_id = file.token_id("eos")};
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    const auto is = [&](int type) { return types[id] == type; };
    spec.vocabulary.emplace_back(is(kUnusedToken) ? "" : tokens[id]);
    if (is(kControlToken) || is(kUnknownToken) || is(kUserToken)) {
      spec.added_tokens.push_back({.id = id, .content = spec.vocabulary.back(), .special = !is(kUserToken)});
    }
  }
  if (is_sentencepiece(file)) {
    read_sentencepiece(file, types, spec);
  } else {
    read_byte_level(file, spec);
  }
  if (adds_bos(file)) spec.prefix_ids = {*file.token_id("bos")};
  if (file.number("tokenizer.ggml.add_eos_token") == 1 && spec.eos_id) spec.suffix_ids = {*spec.eos_id};
  return spec;
}

std::map<std::string, std::string> read_gguf_named_tokens(const GgufFile& file) {
  const std::vector<std::string_view> tokens = read_tokens(file);
  std::map<std::string, std::string> named;
  for (const auto& [name, variable] : kVariables) {
    if (const auto id = file.token_id(name); id && !tokens.empty()) named[variable] = tokens[*id];
  }
  return named;
}

std::map<std::string, std::string> read_gguf_templates(const GgufFile& file) {
  const std::string bos = adds_bos(file) ? read_gguf_named_tokens(file)["bos_token"] : "";
  std::map<std::string, std::string> sources;
  for (const auto& [name, key] : kTemplateKeys) {
    std::string source(file.text(key).value_or(""));
    if (source.empty()) continue;
    require_utf8(source, fmt::format("the chat template in {}", file.path()));
    // llama.cpp adds the BOS that a template leaves out, so some publishers take it out of theirs.
    const bool lacks_bos = source.find(bos) == std::string::npos && source.find("bos_token") == std::string::npos;
    sources[name] = lacks_bos ? "{{ bos_token }}" + source : source;
  }
  return sources;
}

}  // namespace isobit
