// One forward pass over a flat list of tokens, shared by prefill and decode.
#pragma once

#include <cstdint>
#include <span>

namespace isobit {

// Tokens in a page of the KV cache.
constexpr int kPageTokens = 64;
// Chunks of the delta rule start at multiples of this position, and so do the prompt spans of a recurrent model.
constexpr int kChunkTokens = 64;
// In place of a token id that the host has not seen yet: the id last sampled for the span's slot.
constexpr int32_t kLastSampled = -1;

struct Token {
  int32_t id;
  int32_t position;  // in its sequence, which is also its index in the KV cache
  int32_t span;
};

// Consecutive tokens of one sequence: all from its prompt, or all generated. A step has one span per sequence.
struct Span {
  int32_t first_row;
  int32_t rows;
  int32_t position;    // of the first row. At 0 the slot holds garbage and stands for a zero state
  int32_t slot;        // of the sequence's recurrent state and last sampled id
  int32_t first_page;  // position p is in the page Step::pages[first_page + p / kPageTokens]
};

// Generated spans come first. An op may compute them and prompt spans in two different forms, but a token's bits
// must not depend on anything else in the step, nor on where earlier spans of its sequence were cut.
//
// A step with one row per span and no prompt span may be captured and replayed with other tokens, spans and pages.
// So the launches for generated spans depend on the counts below and nothing more. Earlier steps have
// wholly ended before any op of a step begins, because a copy brings each Step to the device.
struct Step {
  const Token* tokens;
  const Span* spans;
  const int32_t* pages;
  int rows;
  int generated_rows;
  int generated_spans;
  std::span<const Span> prompt_spans;  // a copy in host memory of the spans after the generated ones

  constexpr int span_count() const { return generated_spans + static_cast<int>(prompt_spans.size()); }
  constexpr int32_t token_id(int row, const int32_t* last_sampled) const {
    return tokens[row].id == kLastSampled ? last_sampled[spans[tokens[row].span].slot] : tokens[row].id;
  }
};

// Bounds on every step, from which workspaces are sized.
struct StepLimits {
  int rows;
  int spans;
  int context;  // tokens in one sequence
};

}  // namespace isobit
