#include <xgrammar/matcher.h>

#include <algorithm>

#include "text/grammar/compiled.h"
#include "text/grammar/grammar.h"
#include "text/grammar/supervision.h"

namespace isobit {
namespace {

using namespace std::chrono_literals;

// Other requests wait while a mask is made. So an output has a credit of time, which each token tops up.
constexpr CpuTime kMaxCredit = 2s;
constexpr CpuTime kCreditPerToken = 20ms;
constexpr CpuTime kMaxTimePerCall = 500ms;

bool is_empty(std::span<const uint32_t> mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

}  // namespace

struct GrammarMatcher::Parts {
  xgrammar::GrammarMatcher matcher;
  std::span<const int32_t> stop_tokens;
  int mask_words;
  CpuTime credit = kMaxCredit;

  template <typename Call>
  bool on_credit(Call call) {
    const Supervision supervision(std::min(credit, kMaxTimePerCall));
    const bool result = call();
    credit -= supervision.spent();
    return result;
  }

  void fill_with_text_tokens(std::span<uint32_t> mask) {
    int64_t words = std::ssize(mask);
    DLTensor tensor{
        .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
    on_credit([&] { return matcher.FillNextTokenBitmask(&tensor); });
  }
};

GrammarMatcher::GrammarMatcher(const std::shared_ptr<const Grammar>& grammar, std::span<const int32_t> stop_tokens)
    : parts_(new Parts{xgrammar::GrammarMatcher(grammar->compiled), stop_tokens, grammar->mask_words}) {}

GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::fill_mask(std::span<uint32_t> mask, bool may_stop) {
  parts_->fill_with_text_tokens(mask);
  const bool is_complete = parts_->matcher.IsCompleted();
  require(is_complete || !is_empty(mask), "no token can continue the structured output; check that it can be met");

  // A stop token may be ordinary text too, and where it is the only way on, the output ends short.
  for (const int32_t id : parts_->stop_tokens) mask[id / 32] &= ~(1U << id % 32);
  if ((is_complete && may_stop) || is_empty(mask)) {
    for (const int32_t id : parts_->stop_tokens) mask[id / 32] |= 1U << id % 32;
  }
}

bool GrammarMatcher::accept(int32_t token) {
  if (std::ranges::count(parts_->stop_tokens, token) > 0) return true;
  parts_->credit = std::min(parts_->credit + kCreditPerToken, kMaxCredit);
  require(parts_->on_credit([&] { return parts_->matcher.AcceptToken(token); }),
          "the sampling settings left no token that the structured output allows");
  if (!parts_->stop_tokens.empty() || !parts_->matcher.IsCompleted()) return false;

  std::vector<uint32_t> mask(parts_->mask_words);
  parts_->fill_with_text_tokens(mask);
  return is_empty(mask);
}

}  // namespace isobit
