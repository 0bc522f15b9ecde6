// Sampling in a few passes over a row. The bounds of top-k and top-p are found by selection, with no sort.
#include <span>

#include "backend/cpu/kernels.h"
#include "base/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/sample.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

// The first index of `value`, which is among the values.
int find(const float* values, int count, float value) {
  for (int i = 0; i < count; i += kLanes) {
    const auto lane = hn::FindFirstTrue(kFloats, hn::Eq(load(values + i, count - i, NAN), splat(value)));
    if (lane >= 0) return i + static_cast<int>(lane);
  }
  return 0;
}

// NaN if the logits hold a NaN or +infinity, or nothing finite.
double log_total(const float* logits, int count, float best) {
  WideSum total;
  for (int i = 0; i < count; i += kLanes) {
    const Floats below = hn::Sub(load(logits + i, count - i, -kInfinity), splat(best));
    total.add(hn::IfThenElse(hn::IsNaN(below), below, exp_of_negative(below)));
  }
  return std::log(total.total());
}

// How many values reach `bound`.
double count_from(const float* values, int count, float bound) {
  size_t reaching = 0;
  for (int i = 0; i < count; i += kLanes) {
    reaching += hn::CountTrue(kFloats, hn::Ge(load(values + i, count - i, NAN), splat(bound)));
  }
  return static_cast<double>(reaching);
}

// The sum of the weights that reach `bound`.
double sum_from(const float* weights, int count, float bound) {
  WideSum sum;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(weights + i, count - i);
    sum.add(hn::IfThenElseZero(hn::Ge(x, splat(bound)), x));
  }
  return sum.total();
}

// Leaves raw logits in place of logprobs.
void list_top(const float* logits, int count, std::span<ScoredToken> top) {
  const int wanted = static_cast<int>(top.size());
  const auto insert = [&](int id, int place) {
    for (; place > 0 && logits[id] > top[place - 1].logprob; --place) top[place] = top[place - 1];
    top[place] = {id, logits[id]};
  };
  for (int id = 0; id < wanted; ++id) insert(id, id);
  for (int i = wanted; i < count; i += kLanes) {
    if (hn::AllFalse(kFloats, hn::Gt(load(logits + i, count - i, -kInfinity), splat(top.back().logprob)))) continue;
    for (int id = i; id < std::min(count, i + kLanes); ++id) {
      if (logits[id] > top.back().logprob) insert(id, wanted - 1);
    }
  }
}

// Copies the values above `pivot`, or those below it, and returns their number. `out` may be `values`.
int keep_side(const float* values, int count, float pivot, bool above, float* out) {
  int kept = 0;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i, count - i, pivot);
    const auto keep = above ? hn::Gt(x, splat(pivot)) : hn::Lt(x, splat(pivot));
    if (hn::AllFalse(kFloats, keep)) continue;
    store(hn::Compress(x, keep), out + kept, count - i);
    kept += static_cast<int>(hn::CountTrue(kFloats, keep));
  }
  return kept;
}

// The highest value from which the measure (count_from or sum_from) reaches `goal`; failing that, -infinity.
float crossing(const float* values, int count, decltype(sum_from)* measure, double goal, float* scratch) {
  float reaching = -kInfinity;
  for (; count > 0; values = scratch) {
    const float pivot = values[random_bits(0, count) % count];
    const double measured = measure(values, count, pivot);
    const bool reached = measured >= goal;
    if (reached) {
      reaching = pivot;
    } else {
      goal -= measured;
    }
    count = keep_side(values, count, pivot, /*above=*/reached, scratch);
  }
  return reaching;
}

// The first id at which the weights that reach `bound` add up to more than `goal`.
int pick(const float* weights, int count, float bound, double goal) {
  constexpr int kRun = 512;
  int last_run = 0;
  double before_last_run = 0;
  double sum = 0;
  for (int first = 0; first < count && sum <= goal; first += kRun) {
    const double run_sum = sum_from(weights + first, std::min(kRun, count - first), bound);
    if (run_sum == 0) continue;
    last_run = first;
    before_last_run = sum;
    sum += run_sum;
  }
  // Rounding may leave the sum short of the goal; the pick is then the last id that could be picked.
  int id = last_run;
  sum = before_last_run;
  for (int i = last_run; i < std::min(count, last_run + kRun) && sum <= goal; ++i) {
    if (weights[i] < bound || weights[i] == 0) continue;
    id = i;
    sum += weights[i];
  }
  return id;
}

// Applies the mask and the edits. `out` may be `logits`.
void edit_row(const float* logits, int count, const SampleRequest& request, const Sampling& sampling, float* out) {
  if (const uint32_t* mask = sampling.mask_of(request)) {
    static_assert(32 % kLanes == 0);
    const hn::RebindToUnsigned<decltype(kFloats)> words;
    const auto own_bit = hn::Shl(hn::Set(words, 1), hn::Iota(words, 0));
    for (int i = 0; i < count; i += kLanes) {
      const auto allowed = hn::RebindMask(kFloats, hn::TestBit(hn::Set(words, mask[i / 32] >> i % 32), own_bit));
      store(hn::IfThenElse(allowed, load(logits + i, count - i), splat(-kInfinity)), out + i, count - i);
    }
  } else if (out != logits) {
    std::copy_n(logits, count, out);
  }
  for (const LogitEdit& edit : std::span(sampling.edits + request.first_edit, request.edits)) {
    // An infinite penalty can make a NaN, or an infinity with no distance to itself.
    const float edited = edit.apply(out[edit.token]);
    out[edit.token] = std::isnan(edited) ? -kInfinity : std::min(edited, std::numeric_limits<float>::max());
  }
}

// `scratch` has room for two rows. For processed logprobs, `logits` become those that the token was drawn from.
int draw(float* logits, int count, float best, const SampleRequest& request, const Sampling& sampling, float* scratch) {
  float* weights = scratch;
  float* candidates = scratch + count;
  if (request.edits > 0 || request.mask != kNoMask) {
    float* edited = request.processed_logprobs ? logits : weights;
    edit_row(logits, count, request, sampling, edited);
    logits = edited;
    best = highest(logits, count);
  }
  if (request.temperature == 0 || best == -kInfinity) return find(logits, count, best);

  // Top-k looks at logits, since a high temperature rounds different ones to the same weight.
  const bool has_top_k = request.top_k > 0 && request.top_k < count;
  const float lowest = has_top_k ? crossing(logits, count, count_from, request.top_k, candidates) : -kInfinity;
  const auto tempered = [&](Floats x) { return hn::Div(hn::Sub(x, splat(best)), splat(request.temperature)); };
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(logits + i, count - i, -kInfinity);
    const auto in_top_k = hn::Ge(x, splat(lowest));
    Floats weight = splat(0);
    if (!hn::AllFalse(kFloats, in_top_k)) weight = exp_of_negative(tempered(x));
    store(hn::IfThenElseZero(in_top_k, weight), weights + i, count - i);
  }

  float bound = request.min_p;
  if (request.top_p < 1) {
    const double goal = request.top_p * sum_from(weights, count, bound);
    bound = std::max(bound, crossing(weights, count, sum_from, goal, candidates));
  }
  for (int i = 0; request.processed_logprobs && i < count; i += kLanes) {
    const auto kept = hn::Ge(load(weights + i, count - i), splat(std::max(bound, std::numeric_limits<float>::min())));
    store(hn::IfThenElse(kept, tempered(load(logits + i, count - i)), splat(-kInfinity)), logits + i, count - i);
  }
  return pick(weights, count, bound, request.uniform * sum_from(weights, count, bound));
}

Sample sample_row(float* logits, int count, const SampleRequest& request, const Sampling& sampling, float* scratch) {
  float best = highest(logits, count);
  double log_sum = log_total(logits, count, best);
  if (std::isnan(log_sum)) return {.token = {.id = 0, .logprob = NAN}};
  const auto scored = [&](int32_t id) {
    return ScoredToken{id, static_cast<float>(double{logits[id]} - best - log_sum)};
  };

  const bool given = request.given != kNoToken;
  const int32_t token = given ? request.given : draw(logits, count, best, request, sampling, scratch);
  if (request.processed_logprobs) {
    best = highest(logits, count);
    log_sum = log_total(logits, count, best);
  }
  Sample result{.token = scored(token)};
  if (given || request.top_logprobs > 0) {
    result.rank =
        1 + static_cast<int32_t>(count_from(logits, count, std::nextafter(logits[result.token.id], kInfinity)));
  }
  if (request.top_logprobs > 0) {
    const std::span top(result.top.data(), request.top_logprobs);
    list_top(logits, count, top);
    for (ScoredToken& token : top) token = scored(token.id);
  }
  return result;
}

}  // namespace

void sample(ThreadPool& pool, Matrix logits, const Sampling& sampling, Matrix scratch) {
  pool.run(logits.rows, [&](int row, int thread) {
    const SampleRequest& request = sampling.requests[row];
    sampling.samples[row] = sample_row(logits.row(row), logits.columns, request, sampling, scratch.row(thread));
    if (request.slot != kNoSlot) sampling.last_sampled[request.slot] = sampling.samples[row].token.id;
  });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
