#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "backend/reference/definitions.h"

namespace isobit::reference {
namespace {

double sum(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

void drop_below(double bound, Values& weights) {
  std::ranges::replace_if(weights, [&](double weight) { return weight < bound; }, 0.0);
}

Values descending(Values values) {
  std::ranges::sort(values, std::greater());
  return values;
}

// Leaves the logits as they are after temperature and truncation.
int32_t draw(Values& logits, const SampleRequest& request) {
  const auto best = std::ranges::max_element(logits);
  const double highest = *best;
  if (request.temperature == 0 || std::isinf(highest)) return static_cast<int32_t>(best - logits.begin());

  Values weights;
  for (const double logit : logits) weights.push_back(std::exp((logit - highest) / request.temperature));
  drop_below(request.min_p, weights);
  if (request.top_k > 0 && request.top_k < std::ssize(weights)) {
    drop_below(descending(weights)[request.top_k - 1], weights);
  }
  if (request.top_p < 1) {
    const Values sorted = descending(weights);
    size_t crossing = 0;
    for (double missing = request.top_p * sum(sorted) - sorted[0]; missing > 0;) missing -= sorted[++crossing];
    drop_below(sorted[crossing], weights);
  }
  std::ranges::transform(weights, logits.begin(), [](double weight) { return std::log(weight); });
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  return static_cast<int32_t>(std::ranges::upper_bound(weights, request.uniform * weights.back()) - weights.begin());
}

Sample score(const Values& logits, int32_t token, int top_logprobs) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - highest);
  const auto scored = [&](int32_t id) {
    return ScoredToken{id, static_cast<float>(logits[id] - highest - std::log(total))};
  };
  Sample result{.token = scored(token), .rank = 1};
  if (std::isnan(total)) return result;
  for (const double logit : logits) result.rank += logit > logits[token] ? 1 : 0;

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (top_logprobs > 0) std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) { return logits[id]; });
  for (int i = 0; i < top_logprobs; ++i) result.top[i] = scored(ids[i]);
  return result;
}

}  // namespace

Sample sample(std::span<const float> logits, const SampleRequest& request, const Sampling& sampling) {
  const Values raw(logits.begin(), logits.end());
  if (const Sample first = score(raw, 0, 0); std::isnan(first.token.logprob)) return first;
  if (request.given != kNoToken) return score(raw, request.given, request.top_logprobs);

  Values processed = raw;
  if (const uint32_t* mask = sampling.mask_of(request)) {
    for (int id = 0; id < std::ssize(raw); ++id) processed[id] = mask_allows(mask, id) ? raw[id] : -INFINITY;
  }
  for (const LogitEdit& edit : std::span(sampling.edits + request.first_edit, request.edits)) {
    processed[edit.token] = edit.apply(static_cast<float>(processed[edit.token]));
  }
  const int32_t token = draw(processed, request);
  return score(request.processed_logprobs ? processed : raw, token, request.top_logprobs);
}

}  // namespace isobit::reference
