// What a tokenizer is made from, whichever file it came in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace isobit {

// How SentencePiece writes a space: U+2581.
constexpr std::string_view kSpaceMark = "\xE2\x96\x81";

constexpr const char* kGpt2Pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// One change to a piece of text on its way to the merges.
struct TextStep {
  enum class Kind {
    kNfc,
    kNfkc,
    kReplace,            // Each match of `pattern` becomes `text`.
    kPrepend,            // `text` goes before each piece,
    kEnsurePrefix,       // or each that lacks it,
    kEnsureFirstPrefix,  // or only the piece that opens the input, if it lacks it.
    kSplit,              // At each match of `pattern`.
  };
  // What a split does with a match.
  enum class Match { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  Kind kind = Kind::kSplit;
  std::string pattern;  // A regular expression, in Oniguruma's dialect.
  std::string text;
  Match match = Match::kIsolated;
  bool invert = false;  // The text between matches counts as the match.
};

// A token that is found in the text before the merges run.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;  // It is looked for after the normalizers have run.
  bool single_word = false;
  bool lstrip = false;  // It swallows the white space before it,
  bool rstrip = false;  // or after it.
};

struct TokenizerSpec {
  std::vector<std::string> vocabulary;                      // By id, and empty for a spare id.
  std::vector<std::pair<std::string, std::string>> merges;  // The first has the highest priority.
  std::vector<int32_t> merge_ranks;                         // Set if merges can tie, and then the leftmost wins.
  std::vector<AddedToken> added_tokens;

  // Tokens are written in GPT-2's alphabet of one character per byte. If not, they are plain text and kSpaceMark.
  bool byte_level = false;
  bool byte_fallback = false;  // An unknown character becomes tokens such as <0xE2>.
  bool ignore_merges = false;  // A word that is in the vocabulary is taken whole.
  std::optional<int32_t> unknown_id;
  bool fuse_unknown = false;

  std::vector<TextStep> normalizers;
  std::vector<TextStep> pre_tokenizers;
  bool strips_leading_space = false;  // When decoding.

  // What add_special_tokens puts around the text.
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  std::optional<int32_t> eos_id;
};

}  // namespace isobit
