// Runs a tokenizer's normalizers or pre-tokenizers. Each piece goes through all the steps before the next is cut, so no
// list of pieces is ever built.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "text/bpe/regex.h"
#include "text/tokenizer_spec.h"

namespace isobit {

struct Piece {
  std::string_view text;
  bool opens_input = false;

  Piece part(size_t begin, size_t end) const { return {text.substr(begin, end - begin), opens_input && begin == 0}; }
};

using PieceSink = std::function<void(Piece)>;

class TextPipeline {
 public:
  explicit TextPipeline(const std::vector<TextStep>& steps);

  // Pieces reach the sink in order, are never empty, and last only for that call.
  void run(Piece piece, const PieceSink& sink) const { run_from(0, piece, sink); }

 private:
  struct Stage {
    TextStep step;
    std::optional<Regex> regex;
  };

  void run_from(size_t index, Piece piece, const PieceSink& sink) const;
  void split(size_t index, Piece piece, const PieceSink& sink) const;

  std::vector<Stage> stages_;
};

}  // namespace isobit
