#include "text/bpe/text_pipeline.h"

#include <string>

#include "base/error.h"
#include "text/unicode.h"

namespace isobit {
namespace {

using Kind = TextStep::Kind;
using Match = TextStep::Match;

constexpr size_t kMaxSteps = 256;

std::string replace_matches(std::string_view text, const Regex& regex, std::string_view replacement) {
  std::string replaced;
  size_t done = 0;
  regex.for_each_match(text, [&](size_t begin, size_t end) {
    replaced.append(text, done, begin - done).append(replacement);
    done = end;
  });
  replaced.append(text, done);
  return replaced;
}

bool joins(Match match, bool previous_is_match, bool is_match) {
  if (match == Match::kMergedWithPrevious) return is_match && !previous_is_match;
  if (match == Match::kMergedWithNext) return previous_is_match && !is_match;
  return match == Match::kContiguous && previous_is_match == is_match;
}

}  // namespace

TextPipeline::TextPipeline(const std::vector<TextStep>& steps) {
  require(steps.size() <= kMaxSteps, "a tokenizer may have {} steps, not {}", kMaxSteps, steps.size());
  for (const TextStep& step : steps) {
    stages_.push_back({step});
    if (step.kind == Kind::kReplace || step.kind == Kind::kSplit) stages_.back().regex.emplace(step.pattern);
  }
}

void TextPipeline::run_from(size_t index, Piece piece, const PieceSink& sink) const {
  if (piece.text.empty()) return;
  if (index == stages_.size()) return sink(piece);
  const auto& [step, regex] = stages_[index];
  const auto pass_on = [&](std::string_view text) { run_from(index + 1, {text, piece.opens_input}, sink); };
  switch (step.kind) {
    case Kind::kNfc:
      return pass_on(normalize(piece.text, NormalForm::kNfc));
    case Kind::kNfkc:
      return pass_on(normalize(piece.text, NormalForm::kNfkc));
    case Kind::kReplace:
      return pass_on(replace_matches(piece.text, *regex, step.text));
    case Kind::kSplit:
      return split(index, piece, sink);
    case Kind::kEnsureFirstPrefix:
      if (!piece.opens_input) return pass_on(piece.text);
      [[fallthrough]];
    case Kind::kEnsurePrefix:
      if (piece.text.starts_with(step.text)) return pass_on(piece.text);
      [[fallthrough]];
    case Kind::kPrepend:
      return pass_on(std::string(step.text).append(piece.text));
  }
}

void TextPipeline::split(size_t index, Piece piece, const PieceSink& sink) const {
  const TextStep& step = stages_[index].step;
  size_t pending_begin = 0;
  size_t pending_end = 0;
  bool pending_is_match = false;
  const auto flush = [&] {
    const bool removed = step.match == Match::kRemoved && pending_is_match;
    if (!removed) run_from(index + 1, piece.part(pending_begin, pending_end), sink);
    pending_begin = pending_end;
  };
  const auto extend = [&](size_t end, bool is_match) {
    if (!joins(step.match, pending_is_match, is_match)) flush();
    pending_end = end;
    pending_is_match = is_match;
  };
  stages_[index].regex->for_each_match(piece.text, [&](size_t begin, size_t end) {
    if (begin > pending_end) extend(begin, step.invert);
    extend(end, !step.invert);
  });
  if (pending_end < piece.text.size()) extend(piece.text.size(), step.invert);
  flush();
}

}  // namespace isobit
