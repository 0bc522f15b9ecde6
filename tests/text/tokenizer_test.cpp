#include "text/tokenizer.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "helpers.h"
#include "text/bpe/spelling.h"
#include "text/unicode.h"

namespace isobit {
namespace {

using Ids = std::vector<int32_t>;

constexpr std::string_view kByteLevel = R"({
  "added_tokens": [{"id": 300, "content": "<s>", "special": true}],
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "vocab": {"ab": 256, "bc": 257, "ĠĠ": 258, "12": 259, "abc": 260},
            "merges": [["b", "c"], ["a", "b"], ["Ġ", "Ġ"], "1 2"]}})";

constexpr std::string_view kSentencePiece = R"({
  "added_tokens": [{"id": 300, "content": "<s>", "special": true}],
  "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
  "decoder": {"type": "Metaspace", "replacement": "▁"},
  "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "fuse_unk": true,
            "vocab": {"▁": 256, "a": 257, "▁a": 258, "<unk>": 259}, "merges": [["▁", "a"]]}})";

// Ids below 256 are bytes. `patch` is a JSON merge patch for tokenizer.json.
std::unique_ptr<Tokenizer> load(std::string_view base, std::string_view patch = "{}", std::string_view config = "{}") {
  Json file = parse_json(base, "base");
  for (int byte = 0; byte < 256; ++byte) {
    file["model"]["vocab"][base == kByteLevel ? byte_level_letter(byte) : byte_fallback_token(byte)] = byte;
  }
  file.merge_patch(parse_json(patch, "patch"));
  const ModelFolder folder;
  folder.write("tokenizer.json", "\xEF\xBB\xBF" + file.dump());
  folder.write("tokenizer_config.json", config);
  return Tokenizer::load(folder.path());
}

// The tokens of a text, with a bar after each.
std::string cut(const Tokenizer& tokenizer, std::string_view text) {
  std::string tokens;
  for (const int32_t id : tokenizer.encode(text, true)) tokens.append(tokenizer.token_bytes(id)).push_back('|');
  return tokens;
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  EXPECT_EQ(cut(*load(kByteLevel), "abc<s>ab   "), "a|bc|<s>|ab|  | |");
  EXPECT_EQ(cut(*load(kByteLevel, R"({"model": {"ignore_merges": true}})"), "abc"), "abc|");
}

TEST(Tokenizer, DigitsSplitUnlessTheClassDropsThem) {
  constexpr std::string_view kDigits = R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]}})";
  EXPECT_EQ(cut(*load(kByteLevel, kDigits), "  12"), "  |1|2|");
  EXPECT_EQ(cut(*load(kByteLevel, kDigits, R"({"tokenizer_class": "GPT2Tokenizer"})"), "  12"), " | |12|");
}

TEST(Tokenizer, SplitBehaviors) {
  const auto split = [](std::string_view behavior) {
    const std::string patch = fmt::format(R"({{"pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
        {{"type": "Split", "pattern": {{"String": "b"}}, "behavior": "{}"}},
        {{"type": "ByteLevel", "add_prefix_space": true, "use_regex": false}}]}}}})",
                                          behavior);
    const auto tokenizer = load(kByteLevel, patch);
    return tokenizer->decode(tokenizer->encode("abbc", false));
  };
  EXPECT_EQ(split("Isolated"), " a b b c");
  EXPECT_EQ(split("Removed"), " a c");
  EXPECT_EQ(split("MergedWithPrevious"), " ab b c");
  EXPECT_EQ(split("MergedWithNext"), " a b bc");
  EXPECT_EQ(split("Contiguous"), " a bb c");
}

TEST(Tokenizer, AddedTokensFollowTheirFlags) {
  const auto tokenizer = load(kByteLevel, R"({"normalizer": {"type": "NFC"}, "added_tokens": [
      {"id": 300, "content": "<l>", "lstrip": true}, {"id": 301, "content": "<r>", "rstrip": true},
      {"id": 302, "content": "xy", "single_word": true}, {"id": 303, "content": "<l>>"},
      {"id": 304, "content": "é", "normalized": true}]})");
  EXPECT_EQ(cut(*tokenizer, "a \n<l> <r> \tb"), "a|<l>| |<r>|b|");
  EXPECT_EQ(cut(*tokenizer, "xy xyz"), "xy| |x|y|z|");
  EXPECT_EQ(tokenizer->encode("<l>>e\u0301", false), (Ids{303, 304}));
}

TEST(Tokenizer, PostProcessorWrapsTheText) {
  const auto tokenizer = load(kByteLevel, R"({"post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "b"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "e"}}],
      "special_tokens": {"b": {"ids": [300]}, "e": {"ids": [1, 2]}}}})");
  EXPECT_EQ(tokenizer->encode("ab", true), (Ids{300, 256, 1, 2}));
  EXPECT_EQ(tokenizer->encode("ab", false), Ids{256});
}

TEST(Tokenizer, ConfigAddsAndNamesTokens) {
  const auto tokenizer = load(kByteLevel, "{}", R"({"eos_token": {"content": "<end>"},
      "added_tokens_decoder": {"301": {"content": "<end>", "special": false}}})");
  EXPECT_EQ(tokenizer->eos_id(), 301);
  EXPECT_TRUE(tokenizer->is_special(301));
  EXPECT_EQ(tokenizer->encode("<end>", false), Ids{301});
  EXPECT_EQ(load(kByteLevel)->eos_id(), std::nullopt);
}

TEST(Tokenizer, SentencePieceMarksSpacesAndFallsBack) {
  const auto tokenizer = load(kSentencePiece);
  const Ids ids = {258, 256, 0xC3, 0xA9, 300, 258};
  EXPECT_EQ(tokenizer->encode("a é<s>a", false), ids);
  EXPECT_EQ(tokenizer->decode(ids), "a é<s> a");
  EXPECT_EQ(cut(*load(kSentencePiece, "{}", R"({"tokenizer_class": "LlamaTokenizerFast"})"), "a<s>a"), " a|<s>|a|");
  EXPECT_EQ(cut(*load(kSentencePiece, R"({"model": {"byte_fallback": false}})"), "aéxa"), " a|<unk>|a|");
}

TEST(Tokenizer, SpareIdsAndBrokenCharactersDecodeSafely) {
  const auto tokenizer = load(kByteLevel);
  EXPECT_EQ(tokenizer->decode(Ids{-1, 299, 'a', 9999, 0xE2, 0x82, 'b', 0xFF, 0xF0}), "a\uFFFDb\uFFFD\uFFFD");
  EXPECT_FALSE(tokenizer->is_special(9999));
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  const auto tokenizer = load(kByteLevel);
  for (const char* text : {"a\xFF", "a\xC3", "a\xC0\x80", "a\xED\xA0\x80", "a\xF4\x90\x80\x80"}) {
    EXPECT_TRUE(fails_with("not valid UTF-8 (at byte 1)", [&] { tokenizer->encode(text, false); }));
  }
}

TEST(Tokenizer, RefusesWhatItCannotDoByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "model Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"merges": [["x", "y"]]}})", R"("x" and "y")"},
      {R"({"model": {"merges": [["x"]]}})", "malformed"},
      {R"({"model": {"vocab": {"x": 99999999999}}})", "id must be"},
      {R"({"normalizer": {"type": "Lowercase"}})", "normalizer Lowercase"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "pre-tokenizer Whitespace"},
      {R"({"pre_tokenizer": {"type": "Split"}})", "pattern"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "post-processor BertProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "decoder WordPiece"},
  };
  for (const auto& item : cases) EXPECT_TRUE(fails_with(item.second, [&] { load(kByteLevel, item.first); }));
}

TEST(Tokenizer, MissingFileIsNullAndBrokenFileIsNamed) {
  const ModelFolder folder;
  EXPECT_EQ(Tokenizer::load(folder.path()), nullptr);
  folder.write("tokenizer.json", kByteLevel.substr(0, 200));
  EXPECT_TRUE(fails_with("tokenizer.json is not valid JSON", [&] { Tokenizer::load(folder.path()); }));
}

TEST(Normalize, ComposesAndOrdersLongRunsOfMarks) {
  EXPECT_EQ(normalize("xe\u0301\u212B\u1100\u1161\uFB01", NormalForm::kNfc), "x\u00E9\u00C5\uAC00\uFB01");
  EXPECT_EQ(normalize("\uFB01", NormalForm::kNfkc), "fi");
  EXPECT_TRUE(normalize(repeat("\u0301\u0316", 100'000), NormalForm::kNfc) ==
              repeat("\u0316", 100'000) + repeat("\u0301", 100'000));
}

}  // namespace
}  // namespace isobit
