// Turns generated ids into text as they come. It holds back part of a character and whatever may yet become a stop
// string, and keeps nothing else, so the work per token does not grow with the output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace isobit {

class TextStream {
 public:
  struct Options {
    std::vector<std::string> stop;
    bool include_stop = false;
    bool skip_special_tokens = true;
  };

  // The tokenizer must outlive the stream.
  TextStream(const Tokenizer& tokenizer, Options options);

  // The text that is now safe to show, in valid UTF-8. A stop string that ends in this token counts only if `may_stop`.
  std::string push(int32_t id, bool may_stop = true);

  // What was held back. Part of a character becomes U+FFFD.
  std::string finish();

  // The stop string that ended the text. Later tokens are ignored.
  const std::optional<std::string>& stopped_at() const { return stopped_at_; }

 private:
  // A Knuth-Morris-Pratt matcher.
  class Stop {
   public:
    explicit Stop(std::string text);

    // Whether the string ends at this byte.
    bool feed(char byte);
    const std::string& text() const { return text_; }
    size_t matched() const { return matched_; }

   private:
    size_t advance(size_t matched, char byte) const;

    std::string text_;
    std::vector<size_t> borders_;  // By a prefix's length, the length of its longest end that is also a prefix.
    size_t matched_ = 0;
  };

  const Stop* feed(char byte);
  std::string release(size_t length);

  const Tokenizer* tokenizer_;
  std::vector<Stop> stops_;
  bool include_stop_;
  bool skip_special_tokens_;
  std::string partial_character_;
  std::string held_;
  std::optional<std::string> stopped_at_;
};

}  // namespace isobit
