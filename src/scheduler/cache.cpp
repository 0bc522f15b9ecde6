#include "scheduler/cache.h"

#include <algorithm>
#include <ranges>

#include "base/sizes.h"

namespace isobit {

Cache::Cache(const SchedulerLimits& limits)
    : limits_(limits),
      pools_{Pool(limits.pools[kPages]), Pool(limits.pools[kWindowPages]), Pool(limits.pools[kSlots])} {}

const PrefixTree::Key& Cache::key_of(const Sequence& sequence, int page) {
  const int first = page * limits_.page_tokens;
  const int end = first + limits_.page_tokens;
  const int prompt = sequence.prompt_tokens();
  key_.assign(sequence.prompt.begin() + std::min(first, prompt), sequence.prompt.begin() + std::min(end, prompt));
  for (int position = std::max(first, prompt); position < end; ++position) {
    const int32_t token = sequence.output[position - prompt];
    key_.push_back(limits_.two_forms ? ~token : token);
  }
  if (page == 0) key_.insert(key_.end(), sequence.salt.begin(), sequence.salt.end());
  return key_;
}

Match Cache::find(const Sequence& sequence) {
  if (!limits_.caches_prefixes) return {};
  // The newest token's row is always computed, for its logits.
  const bool owes_scores = sequence.scores_prompt && sequence.reached < sequence.prompt_tokens();
  Match match{.limit = owes_scores ? sequence.reached : sequence.length - 1};
  int windows_from = 0;  // each page since this one has its window page
  for (int index = 0, page = PrefixTree::kRoot; index < match.limit / limits_.page_tokens; ++index) {
    page = tree_.child(page, key_of(sequence, index));
    if (page == kNoUnit) break;
    match.pages.push_back(page);
    const int end = (index + 1) * limits_.page_tokens;
    if (tree_.kept(page, kWindowPages) == kNoUnit) windows_from = index + 1;
    const bool has_window = limits_.window == 0 || windows_from <= limits_.first_window_page(end);
    const bool has_state = !limits_.recurrent || tree_.kept(page, kSlots) != kNoUnit;
    if (has_window && has_state) match.position = end;
  }
  return match;
}

bool Cache::start(Sequence& sequence, const Match& match, int spare) {
  sequence.computed = match.position;
  sequence.cached_pages = match.position / limits_.page_tokens;
  sequence.pages.assign(match.pages.begin(), match.pages.begin() + sequence.cached_pages);
  if (limits_.window > 0) {
    sequence.first_window_page = limits_.first_window_page(match.position);
    sequence.window_pages.resize(sequence.first_window_page);
    for (const int32_t page : sequence.pages | std::views::drop(sequence.first_window_page)) {
      sequence.window_pages.push_back(tree_.kept(page, kWindowPages));
    }
  }
  hold_tables(sequence);
  if (!reserve(sequence, spare)) {
    release_tables(sequence);
    return false;
  }

  if (!limits_.recurrent || match.position == 0) {
    sequence.slot = take(kSlots);
    return true;
  }
  // This makes the snapshot the last to be evicted. If it is the only slot left, it simply becomes the sequence's.
  const int32_t snapshot = tree_.kept(sequence.pages[sequence.cached_pages - 1], kSlots);
  pools_[kSlots].hold(snapshot);
  pools_[kSlots].release(snapshot);
  sequence.slot = take(kSlots);
  if (sequence.slot != snapshot) copies_.push_back({kSlots, sequence.slot, snapshot});
  return true;
}

bool Cache::fork(Sequence& sequence, const Sequence& source, int spare) {
  if (pools_[kPages].available() <= spare || (limits_.window > 0 && pools_[kWindowPages].available() <= spare)) {
    return false;
  }
  sequence.computed = source.computed;
  sequence.cached_pages = source.cached_pages;
  sequence.pages = source.pages;
  sequence.window_pages = source.window_pages;
  sequence.first_window_page = source.first_window_page;
  sequence.landmarks = source.landmarks;
  hold_tables(sequence);

  const auto make_own = [&](Store store, int32_t& unit) {
    const int32_t shared = std::exchange(unit, take(store));
    copies_.push_back({store, unit, shared});
    pools_[store].release(shared);
  };
  if (sequence.computed % limits_.page_tokens != 0) {
    make_own(kPages, sequence.pages.back());
    if (limits_.window > 0) make_own(kWindowPages, sequence.window_pages.back());
  }
  sequence.slot = take(kSlots);
  if (limits_.recurrent) copies_.push_back({kSlots, sequence.slot, source.slot});
  return true;
}

bool Cache::reserve(Sequence& sequence, int spare) {
  const auto lacks = [&](Store store, const std::vector<int32_t>& table, int end) {
    return ceil_div(end, limits_.page_tokens) - std::ssize(table) + spare > pools_[store].available();
  };
  // A whole window from the start, so that a prompt is not admitted only to be preempted.
  const int window_end = std::min(sequence.length, std::max(sequence.computed + 1, limits_.window));
  if (lacks(kPages, sequence.pages, sequence.length)) return false;
  if (limits_.window > 0 && lacks(kWindowPages, sequence.window_pages, window_end)) return false;
  while (std::ssize(sequence.pages) * limits_.page_tokens < sequence.length) sequence.pages.push_back(take(kPages));
  extend_window(sequence, window_end);
  return true;
}

int Cache::extend_window(Sequence& sequence, int end) {
  if (limits_.window == 0) return end;
  const auto covered = [&] { return static_cast<int>(sequence.window_pages.size()) * limits_.page_tokens; };
  while (covered() < end && pools_[kWindowPages].available() > 0) sequence.window_pages.push_back(take(kWindowPages));
  return std::min(end, covered());
}

void Cache::record(Sequence& sequence, bool will_return) {
  if (limits_.caches_prefixes) {
    const bool keeps_output = !limits_.recurrent && (will_return || !limits_.two_forms);
    // A token that the host has not confirmed may come after a stop.
    const int end = std::min(sequence.computed, keeps_output ? sequence.known_tokens() : sequence.prompt_tokens());
    while (sequence.cached_pages < end / limits_.page_tokens) enter_page(sequence);
    if (limits_.recurrent) take_snapshot(sequence);
  }
  if (limits_.window > 0) slide_window(sequence);
}

// If the tree has the page already, the two hold the same bits, and the sequence gives up its own.
void Cache::enter_page(Sequence& sequence) {
  const int index = sequence.cached_pages++;
  const int32_t parent = index == 0 ? PrefixTree::kRoot : sequence.pages[index - 1];
  const PrefixTree::Key& key = key_of(sequence, index);
  int32_t& page = sequence.pages[index];
  if (const int32_t cached = tree_.child(parent, key); cached != kNoUnit) {
    swap_for(kPages, page, cached);
  } else {
    tree_.add(parent, key, page);
    keep(kPages, page, page);
  }

  if (limits_.window == 0 || index < sequence.first_window_page) return;
  if (const int32_t cached = tree_.kept(page, kWindowPages); cached != kNoUnit) {
    swap_for(kWindowPages, sequence.window_pages[index], cached);
  } else {
    keep(kWindowPages, sequence.window_pages[index], page);
  }
}

void Cache::keep(Store store, int32_t unit, int32_t page) {
  tree_.kept(page, store) = unit;
  pools_[store].set_owner(unit, page);
}

void Cache::swap_for(Store store, int32_t& held, int32_t cached) {
  pools_[store].hold(cached);
  pools_[store].release(std::exchange(held, cached));
}

void Cache::take_snapshot(const Sequence& sequence) {
  if (std::ranges::count(sequence.landmarks, sequence.computed) == 0 || pools_[kSlots].available() == 0) return;
  const int32_t page = sequence.pages[sequence.cached_pages - 1];
  if (tree_.kept(page, kSlots) != kNoUnit) return;
  const int32_t snapshot = take(kSlots);
  copies_.push_back({kSlots, snapshot, sequence.slot});
  keep(kSlots, snapshot, page);
  pools_[kSlots].release(snapshot);
}

// One long prompt must not flush the pool, so only the pages that a hit near a landmark would need are worth keeping.
void Cache::slide_window(Sequence& sequence) {
  for (int& index = sequence.first_window_page; index < limits_.first_window_page(sequence.computed); ++index) {
    const bool wanted = std::ranges::any_of(sequence.landmarks, [&](int landmark) {
      return index >= limits_.first_window_page(landmark) && index <= landmark / limits_.page_tokens;
    });
    pools_[kWindowPages].release(sequence.window_pages[index], !wanted);
  }
}

void Cache::release(Sequence& sequence) {
  release_tables(sequence);
  pools_[kSlots].release(sequence.slot);
}

void Cache::hold_tables(const Sequence& sequence) {
  for (const int32_t page : sequence.pages) pools_[kPages].hold(page);
  for (const int32_t page : sequence.window_pages | std::views::drop(sequence.first_window_page)) {
    pools_[kWindowPages].hold(page);
  }
}

void Cache::release_tables(Sequence& sequence) {
  for (const int32_t page : sequence.pages | std::views::reverse) pools_[kPages].release(page);
  for (const int32_t page : sequence.window_pages | std::views::drop(sequence.first_window_page)) {
    pools_[kWindowPages].release(page);
  }
  sequence.pages.clear();
  sequence.window_pages.clear();
  sequence.computed = 0;
}

int32_t Cache::take(Store store) {
  const auto [unit, page] = pools_[store].take();
  if (page == kNoUnit) return unit;
  tree_.kept(page, store) = kNoUnit;
  if (store == kPages) {
    for (const Store other : {kWindowPages, kSlots}) {
      if (const int32_t kept = tree_.kept(page, other); kept != kNoUnit) pools_[other].disown(kept);
    }
    tree_.remove(page);
  }
  return unit;
}

double Cache::usage() const {
  const auto share = [&](Store store) {
    const int units = limits_.pools[store].units;
    return static_cast<double>(units - pools_[store].available()) / std::max(units, 1);
  };
  return std::max(share(kPages), share(kWindowPages));
}

}  // namespace isobit
