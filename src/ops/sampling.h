// Turning a row of logits into a token. The host supplies the random number, so the op is a pure function. It may
// overwrite the logits.
#pragma once

#include <array>
#include <cstdint>

namespace isobit {

constexpr int kMaxVocabulary = 1 << 20;
constexpr int kMaxTopLogprobs = 20;
constexpr int32_t kNoToken = -1;
constexpr int32_t kNoSlot = -1;
constexpr int32_t kNoMask = -1;

// A mask has a bit for each token, set if the token may be picked.
constexpr int mask_words(int vocabulary) { return (vocabulary + 31) / 32; }
constexpr bool mask_allows(const uint32_t* mask, int id) { return (mask[id / 32] >> id % 32 & 1) != 0; }

// A penalty or a bias. A row has at most one for each token.
struct LogitEdit {
  int32_t token;
  float repetition;
  float offset;

  constexpr float apply(float logit) const { return (logit > 0 ? logit / repetition : logit * repetition) + offset; }
};

// The order is: raw logprobs; the mask; edits; at temperature 0, the first highest logit; temperature; min-p; top-k;
// top-p. Top-k and top-p keep the token that crosses the bound and all that tie with it. The pick is the first id whose
// cumulative probability, in id order, exceeds `uniform`. If the mask and the edits leave no token, it is token 0.
struct SampleRequest {
  double uniform = 0;
  float temperature = 0;
  float min_p = 0;
  float top_p = 1;
  int32_t top_k = 0;         // 0 keeps all
  int32_t given = kNoToken;  // a token to score in place of a pick
  int32_t top_logprobs = 0;  // at most kMaxTopLogprobs, and at most the vocabulary
  int32_t slot = kNoSlot;    // where in last_sampled the pick goes
  int32_t first_edit = 0;
  int32_t edits = 0;
  int32_t mask = kNoMask;  // where in Sampling::masks its words begin
  // Reports logprobs and ranks in the distribution that the pick is drawn from; at temperature 0, the one after the
  // edits. Spare places in `top` then hold -infinity, with any id. It has no effect on a given token.
  bool processed_logprobs = false;
};

struct ScoredToken {
  int32_t id;
  float logprob;
};

struct Sample {
  ScoredToken token;  // if the row holds a NaN or +infinity, a valid id with a NaN logprob
  int32_t rank;       // 1 + the number of higher logits; set only if top_logprobs > 0 or a token was given
  std::array<ScoredToken, kMaxTopLogprobs> top;  // most likely first, ties in id order
};

struct Sampling {
  const SampleRequest* requests;  // one per row
  LogitEdit* edits;               // rows share none, and the op may overwrite them
  Sample* samples;                // one per row
  int32_t* last_sampled;
  const uint32_t* masks = nullptr;

  constexpr const uint32_t* mask_of(const SampleRequest& request) const {
    return request.mask == kNoMask ? nullptr : masks + request.mask;
  }
};

}  // namespace isobit
