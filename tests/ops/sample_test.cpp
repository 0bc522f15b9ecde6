#include <algorithm>
#include <cmath>
#include <utility>

#include "base/random.h"
#include "ops/op_test.h"

namespace isobit::testing {
namespace {

// Every request is put to the same logits.
std::vector<Sample> sample(Rig& rig, const Floats& logits, std::vector<SampleRequest> requests,
                           const std::vector<LogitEdit>& edits = {}, const std::vector<uint32_t>& masks = {}) {
  Floats rows;
  std::vector<LogitEdit> own_edits;
  for (size_t i = 0; i < requests.size(); ++i) {
    rows.insert(rows.end(), logits.begin(), logits.end());
    const auto first = edits.begin() + std::exchange(requests[i].first_edit, static_cast<int32_t>(own_edits.size()));
    own_edits.insert(own_edits.end(), first, first + requests[i].edits);
    requests[i].slot = i == 1 ? kNoSlot : static_cast<int32_t>(i);
  }
  const Sampling sampling{.requests = rig.upload(requests),
                          .edits = rig.upload(own_edits),
                          .samples = reinterpret_cast<Sample*>(rig.poisoned(sizeof(Sample) * requests.size())),
                          .last_sampled = rig.upload(std::vector<int32_t>(requests.size(), -7)),
                          .masks = rig.upload(masks)};
  rig.ops().sample(rig.matrix(rows, static_cast<int>(logits.size())), sampling);
  const std::vector<Sample> samples = rig.download(sampling.samples, requests.size());
  const std::vector<int32_t> last_sampled = rig.download(sampling.last_sampled, requests.size());
  for (size_t i = 0; i < samples.size(); ++i) EXPECT_EQ(last_sampled[i], i == 1 ? -7 : samples[i].token.id);
  return samples;
}

void expect_same(const ScoredToken& actual, const ScoredToken& expected) {
  EXPECT_EQ(actual.id, expected.id);
  EXPECT_NEAR(actual.logprob, expected.logprob, 3e-7 * (2 + std::abs(expected.logprob)));
}

// Three masks: one allows most tokens, one a few, and one only the last. The spare bits at the end are set.
std::vector<uint32_t> masks_for(int vocabulary, int32_t forbidden) {
  std::vector<uint32_t> masks;
  for (const double share : {0.9, 12.0 / vocabulary, 0.0}) {
    for (int id = 0; id < 32 * mask_words(vocabulary); ++id) {
      if (id % 32 == 0) masks.push_back(0);
      const bool allowed = id >= vocabulary - 1 || (id != forbidden && to_uniform(random_bits(5, id)) < share);
      masks.back() |= static_cast<uint32_t>(allowed) << id % 32;
    }
  }
  return masks;
}

TEST_P(OpTest, SamplingMatchesTheReference) {
  const std::vector<SampleRequest> settings = {
      {},
      {.top_logprobs = kMaxTopLogprobs},
      {.given = 11, .top_logprobs = 3},
      {.temperature = 1},
      {.temperature = 1e-3F},
      {.temperature = 0.7F, .top_k = 5, .top_logprobs = 1},
      {.temperature = 1.5F, .top_k = 3000},
      {.temperature = 1, .top_p = 0.9F},
      {.temperature = 2, .top_p = 0.01F},
      {.temperature = 1, .min_p = 0.05F},
      {.temperature = 0.6F, .min_p = 0.001F, .top_p = 0.95F, .top_k = 20},
      {.edits = 3},
      {.temperature = 1, .top_k = 4, .top_logprobs = 2, .first_edit = 1, .edits = 3},
  };
  for (const int vocabulary : {37, 1001, 70'003}) {
    for (const bool has_ties : {false, true}) {
      Floats logits = normal_values(vocabulary, vocabulary, 3);
      // A heavy tail, as a model has.
      for (float& logit : logits) logit += logit * logit * logit / 60;
      if (has_ties) std::ranges::transform(logits, logits.begin(), [](float logit) { return std::round(logit); });
      const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
      const std::vector<LogitEdit> edits = {{(best + 1) % vocabulary, 1, 60},
                                            {best, 1, -INFINITY},
                                            {(best + 2) % vocabulary, 1.3F, 20},
                                            {(best + 3) % vocabulary, 0.5F, 18}};
      std::vector<SampleRequest> requests;
      for (int draw = 0; draw < (vocabulary > 2000 ? 1 : 8); ++draw) {
        requests.insert(requests.end(), settings.begin(), settings.end());
      }
      for (size_t i = 0; i < requests.size(); ++i) requests[i].uniform = to_uniform(random_bits(vocabulary, i));

      const std::vector<Sample> actual = sample(rig(), logits, requests, edits);
      const std::vector<Sample> expected = sample(reference(), logits, requests, edits);
      for (size_t i = 0; i < requests.size(); ++i) {
        SCOPED_TRACE(::testing::Message()
                     << vocabulary << " tokens, ties " << has_ties << ", setting " << i % settings.size());
        expect_same(actual[i].token, expected[i].token);
        if (requests[i].top_logprobs > 0) {
          EXPECT_EQ(actual[i].rank, expected[i].rank);
        }
        for (int j = 0; j < requests[i].top_logprobs; ++j) expect_same(actual[i].top[j], expected[i].top[j]);
      }
      const Sample scored = sample(other_rig(), logits, {{.given = actual[3].token.id}})[0];
      EXPECT_EQ(scored.token.logprob, actual[3].token.logprob);
      EXPECT_EQ(scored.rank, expected[3].rank);
    }
  }
}

TEST_P(OpTest, MasksAndProcessedLogprobsMatchTheReference) {
  // A back end may drop a token whose probability is below this.
  constexpr float kNegligible = -30;
  const std::vector<SampleRequest> settings = {
      {.top_logprobs = 5},
      {.given = 11, .top_logprobs = 2},
      {.temperature = 1, .top_logprobs = 3},
      {.temperature = 0.7F, .top_k = 5, .top_logprobs = 8},
      {.temperature = 1.5F, .top_p = 0.9F, .top_k = 30, .top_logprobs = 1},
      {.temperature = 1, .min_p = 0.05F, .top_p = 0.8F, .top_logprobs = 4, .edits = 2},
      {.top_logprobs = 2, .edits = 2},
  };
  for (const int vocabulary : {37, 1000, 40'003}) {
    const Floats logits = normal_values(vocabulary, vocabulary, 3);
    const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
    const std::vector<LogitEdit> edits = {{best, 1, 5}, {(best + 1) % vocabulary, 1.3F, 9}};
    const std::vector<uint32_t> masks = masks_for(vocabulary, best);
    std::vector<SampleRequest> requests;
    for (const int32_t mask : {kNoMask, 0, mask_words(vocabulary), 2 * mask_words(vocabulary)}) {
      for (const bool processed : {false, true}) {
        for (SampleRequest request : settings) {
          request.uniform = to_uniform(random_bits(vocabulary, requests.size()));
          request.mask = mask;
          request.processed_logprobs = processed;
          requests.push_back(request);
        }
      }
    }

    const std::vector<Sample> actual = sample(rig(), logits, requests, edits, masks);
    const std::vector<Sample> expected = sample(reference(), logits, requests, edits, masks);
    for (size_t i = 0; i < requests.size(); ++i) {
      SCOPED_TRACE(::testing::Message() << vocabulary << " tokens, request " << i);
      expect_same(actual[i].token, expected[i].token);
      EXPECT_EQ(actual[i].rank, expected[i].rank);
      for (int j = 0; j < requests[i].top_logprobs; ++j) {
        if (std::max(actual[i].top[j].logprob, expected[i].top[j].logprob) < kNegligible) continue;
        expect_same(actual[i].top[j], expected[i].top[j]);
      }
    }
  }
}

TEST_P(OpTest, AMaskChangesThePickAndNotTheRawLogprobs) {
  const Floats logits = {std::log(0.1F), std::log(0.5F), std::log(0.3F), std::log(0.1F)};
  const auto samples = sample(rig(), logits,
                              {{.top_logprobs = 1, .edits = 1, .mask = 0},
                               {.uniform = 0.3, .temperature = 0.5F, .mask = 0, .processed_logprobs = true},
                               {.uniform = 0.9, .temperature = 1, .top_p = 0.5F, .mask = 1}},
                              {{1, 1, 100}}, {0b0101, 0});
  expect_same(samples[0].token, {2, std::log(0.3F)});
  expect_same(samples[0].top[0], {1, std::log(0.5F)});
  EXPECT_EQ(samples[0].rank, 2);
  expect_same(samples[1].token, {2, std::log(0.9F)});
  EXPECT_EQ(samples[2].token.id, 0);
}

TEST_P(OpTest, ExtremeDrawsPickTokensThatWereKept) {
  const Floats logits = {-50, 1, 2, -50, 1.5F, -50};
  const auto samples = sample(rig(), logits,
                              {{.uniform = 0, .temperature = 1, .top_k = 3},
                               {.uniform = std::nextafter(1.0, 0.0), .temperature = 1, .top_k = 3}});
  EXPECT_EQ(samples[0].token.id, 1);
  EXPECT_EQ(samples[1].token.id, 4);
}

TEST_P(OpTest, ABrokenLogitGivesANanLogprob) {
  for (const float broken : {NAN, INFINITY}) {
    Floats logits = normal_values(300, 1);
    logits[123] = broken;
    for (const Sample& result : sample(rig(), logits, {{}, {.temperature = 1, .top_p = 0.5F, .top_logprobs = 4}})) {
      EXPECT_TRUE(std::isnan(result.token.logprob));
      EXPECT_TRUE(result.token.id >= 0 && result.token.id < 300);
    }
  }
}

}  // namespace
}  // namespace isobit::testing
