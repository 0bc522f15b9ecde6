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

int32_t draw(const std::vector<float>& logits, const SampleRequest& request) {
  const auto best = std::ranges::max_element(logits);
  if (request.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  Values weights;
  for (const float logit : logits) weights.push_back(std::exp((double{logit} - *best) / request.temperature));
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
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  return static_cast<int32_t>(std::ranges::upper_bound(weights, request.uniform * weights.back()) - weights.begin());
}

}  // namespace

Sample sample(std::span<const float> logits, const SampleRequest& request, std::span<const LogitEdit> edits) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  const auto scored = [&](int32_t id) {
    return ScoredToken{id, static_cast<float>(logits[id] - highest - std::log(total))};
  };
  if (std::isnan(total)) return {.token = scored(0)};

  std::vector<float> edited(logits.begin(), logits.end());
  for (const LogitEdit& edit : edits) edited[edit.token] = edit.apply(edited[edit.token]);
  Sample result{.token = scored(request.given == kNoToken ? draw(edited, request) : request.given)};
  result.rank = 1;
  for (const float logit : logits) result.rank += logit > logits[result.token.id] ? 1 : 0;

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) { return logits[id]; });
  for (int i = 0; i < request.top_logprobs; ++i) result.top[i] = scored(ids[i]);
  return result;
}

}  // namespace isobit::reference
