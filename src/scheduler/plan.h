// What goes into the scheduler and what comes out.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <span>
#include <vector>

namespace isobit {

using SequenceId = int64_t;

// The three kinds of memory that a sequence holds. A slot has its recurrent state and its last sampled id.
enum Store : uint8_t { kPages, kWindowPages, kSlots, kStoreCount };

struct PoolSize {
  int units = 0;
  // Once this many hold only cache entries, the oldest is reused before a unit that has never been touched.
  int most_idle = INT_MAX;
};

struct SchedulerLimits {
  int step_tokens;
  int seats;  // sequences that run at once; at most step_tokens, and at most the slots
  // Each has enough for the longest sequence. Slots that no sequence holds keep snapshots of recurrent state.
  std::array<PoolSize, kStoreCount> pools;
  int page_tokens;
  int window = 0;          // keys that a token sees in windowed layers, its own included; 0 if there are none
  bool recurrent = false;  // if so, prompts are cut only where pages end, and resumed only from snapshots
  bool two_forms = false;  // whether a generated token's bits differ from those of the same token in a prompt
  bool caches_prefixes = true;

  int chunk_tokens() const { return recurrent ? page_tokens : 1; }
  // A chunk goes ahead even when the budget has no room for it, or its prompt would never move.
  int max_rows() const { return std::max(step_tokens, seats + chunk_tokens()); }
  int first_window_page(int position) const { return std::max(position - window + 1, 0) / page_tokens; }
};

// The spans must last until the sequence is removed. Sequences with consecutive ids and the very same `prompt` are
// choices of one request.
struct SequenceSpec {
  SequenceId id;  // grows with the time of arrival
  std::span<const int32_t> prompt;
  int max_new_tokens;
  int priority = 0;               // lower goes first
  std::span<const int32_t> salt;  // sequences share a prefix only if this is equal too
  bool scores_prompt = false;     // if so, each row of the prompt must be computed once, cached or not
};

// Consecutive tokens of one sequence: all from its prompt, or all generated.
struct Work {
  SequenceId id;
  int position;
  int rows;
  int slot;
  // From position 0, and valid until the scheduler is next changed. Entries behind the window mean nothing.
  std::span<const int32_t> pages;
  std::span<const int32_t> window_pages;
  bool generated;
  bool reaches_end;  // the last row is the sequence's newest token, and so predicts the next
};

// A choice that computes no prompt: its first token is drawn from the last row of another's work.
struct Fork {
  SequenceId id;
  int slot;
  int work;  // an index in Plan::work
};

struct Copy {
  Store store;
  int32_t to;
  int32_t from;
};

struct Plan {
  std::vector<Copy> copies;  // to be made in order, before the work
  std::vector<Work> work;    // generated work comes first
  std::vector<Fork> forks;
};

}  // namespace isobit
