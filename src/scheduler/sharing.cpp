#include "scheduler/sharing.h"

#include <algorithm>

namespace isobit {
namespace {

// A snapshot cuts a prompt in two, which costs a step. That is not worth it to save a later prompt this many pages.
constexpr int kCheapPages = 2;

// The end of the last page, within the match's limit, that two prompts share; 0 if `other` is behind the match.
int shared_with(const Sequence& other, const Sequence& sequence, const Match& match, int page_tokens) {
  const int hit = match.position / page_tokens;
  const bool same_start = hit == 0 ? std::ranges::equal(other.salt, sequence.salt)
                                   : other.cached_pages >= hit && other.pages[hit - 1] == match.pages[hit - 1];
  const int end = std::min({other.prompt_tokens(), sequence.prompt_tokens(), match.limit});
  if (!same_start || end <= match.position) return 0;
  const auto own = sequence.prompt.begin();
  const auto parting = std::mismatch(own + match.position, own + end, other.prompt.begin() + match.position).first;
  return static_cast<int>(parting - own) / page_tokens * page_tokens;
}

std::vector<int> landmarks_of(const Sequence& sequence, int start, int branch, const SchedulerLimits& limits) {
  const int page = limits.page_tokens;
  const int prompt = sequence.prompt_tokens();
  // A chat's next turn parts from this one in the template's last few tokens, such as an opening <think>.
  const int end = std::max(prompt - std::max(page / 4, 1), 0) / page * page;
  branch = std::min(branch, (prompt - 1) / page * page);
  if (!limits.recurrent) return {std::min(branch, end), end};

  std::vector<int> landmarks;
  if (branch - start >= (start == 0 ? 1 : kCheapPages) * page) landmarks.push_back(start = branch);
  if (prompt - start > kCheapPages * page) landmarks.push_back(end);
  return landmarks;
}

}  // namespace

Outlook outlook_for(const Sequence& sequence, const Match& match, std::span<Sequence* const> prefilling,
                    const SchedulerLimits& limits) {
  int branch = static_cast<int>(match.pages.size()) * limits.page_tokens;
  for (const Sequence* other : prefilling) {
    if (sequence.can_fork_from(*other)) return {.should_wait = true};
    const int shared = shared_with(*other, sequence, match, limits.page_tokens);
    const int had = std::max(match.position, other->cached_pages * limits.page_tokens);
    const auto is_gain = [&](int position) { return position > had && position <= shared; };
    if (limits.recurrent ? std::ranges::any_of(other->landmarks, is_gain) : is_gain(shared)) {
      return {.should_wait = true};
    }
    branch = std::max(branch, shared);
  }
  if (!limits.caches_prefixes) return {};
  return {.landmarks = landmarks_of(sequence, match.position, branch, limits)};
}

}  // namespace isobit
