#include "engine/generation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/random.h"
#include "base/sizes.h"

namespace isobit {
namespace {

OutputToken to_output(const Sample& sample, int alternatives, bool has_rank) {
  OutputToken token{.id = sample.token.id, .logprob = sample.token.logprob, .rank = has_rank ? sample.rank : 0};
  for (const ScoredToken& top : std::span(sample.top).first(alternatives)) token.top.push_back({top.id, top.logprob});
  return token;
}

}  // namespace

Generation::Progress& Generation::progress() {
  if (progress_) return *progress_;
  const SamplingParams& sampling = job_->sampling;
  progress_ = std::make_unique<Progress>(Progress{.edits = LogitEdits(sampling, job_->prompt)});
  if (job_->tokenizer != nullptr) {
    progress_->text.emplace(*job_->tokenizer, TextStream::Options{.stop = sampling.stop,
                                                                  .include_stop = sampling.include_stop_str_in_output,
                                                                  .skip_special_tokens = sampling.skip_special_tokens});
  }
  return *progress_;
}

int32_t Generation::token_at(int position) {
  if (position < std::ssize(job_->prompt)) return job_->prompt[position];
  const size_t index = position - job_->prompt.size();
  return index < progress().output.size() ? progress().output[index] : kLastSampled;
}

Harvest Generation::add_to(Batch& batch, const Work& work) {
  const int first_row = static_cast<int>(batch.tokens.size());
  const int end = work.position + work.rows;
  for (int position = work.position; position < end; ++position) {
    batch.tokens.push_back({token_at(position), position, static_cast<int32_t>(batch.spans.size())});
  }
  batch.spans.push_back({first_row, work.rows, work.position, work.slot, static_cast<int32_t>(batch.pages.size())});
  batch.pages.insert(batch.pages.end(), work.pages.begin(), work.pages.begin() + ceil_div(end, kPageTokens));
  if (work.generated) {
    ++batch.generated_spans;
    batch.generated_rows += work.rows;
  }

  Harvest harvest{.next_token = work.reaches_end && job_->max_new_tokens > 0, .reaches_end = work.reaches_end};
  if (const std::optional<int> alternatives = job_->sampling.prompt_logprobs) {
    // A prompt that is recomputed after preemption is not scored again.
    for (int& position = progress().scores_planned; position < end && position + 1 < std::ssize(job_->prompt);
         ++position) {
      batch.sampled_rows.push_back(first_row + position - work.position);
      batch.requests.push_back({.given = job_->prompt[position + 1], .top_logprobs = *alternatives});
      ++harvest.prompt_scores;
    }
  }
  if (harvest.next_token) request_next_token(batch, work);
  return harvest;
}

void Generation::request_next_token(Batch& batch, const Work& work) {
  const SamplingParams& sampling = job_->sampling;
  const int position = work.position + work.rows;
  const auto first_edit = static_cast<int32_t>(batch.edits.size());
  const bool may_stop = position - std::ssize(job_->prompt) >= sampling.min_tokens;
  progress().edits.append_to(batch.edits, may_stop ? std::span<const int32_t>() : job_->stop_tokens);
  batch.sampled_rows.push_back(static_cast<int32_t>(batch.tokens.size()) - 1);
  batch.requests.push_back({.uniform = to_uniform(random_bits(random_bits(job_->seed, choice_), position)),
                            .temperature = sampling.temperature,
                            .min_p = sampling.min_p,
                            .top_p = sampling.top_p,
                            .top_k = std::max(sampling.top_k, 0),
                            .top_logprobs = sampling.logprobs,
                            .slot = work.slot,
                            .first_edit = first_edit,
                            .edits = static_cast<int32_t>(batch.edits.size()) - first_edit});
}

bool Generation::receive(const Harvest& harvest, std::span<const Sample> samples) {
  if (std::ranges::any_of(samples, [](const Sample& sample) { return std::isnan(sample.token.logprob); })) {
    end(FinishReason::kError, "the model computed a logit that is not a number; its weights may be damaged");
    return true;
  }
  Output& unsent = progress().unsent;
  for (const Sample& sample : samples.first(harvest.prompt_scores)) {
    unsent.prompt_tokens.push_back(to_output(sample, job_->sampling.prompt_logprobs.value_or(0), true));
  }
  if (!harvest.reaches_end) return false;

  if (harvest.next_token) accept(samples.back());
  if (!unsent.finish && std::ssize(progress().output) == job_->max_new_tokens) unsent.finish = FinishReason::kLength;
  const bool ended = unsent.finish.has_value();
  send();
  return ended;
}

void Generation::accept(const Sample& sample) {
  const SamplingParams& sampling = job_->sampling;
  auto& [edits, text, output, scores_planned, unsent] = progress();
  const int32_t id = sample.token.id;
  output.push_back(id);
  edits.count_output(id);
  unsent.tokens.push_back(to_output(sample, sampling.logprobs, sampling.logprobs > 0));

  const bool is_stop_token = std::ranges::binary_search(job_->stop_tokens, id);
  if (text && (!is_stop_token || sampling.include_stop_str_in_output)) {
    unsent.text = text->push(id, std::ssize(output) > sampling.min_tokens);
    unsent.stop_string = text->stopped_at();
  }
  if (is_stop_token && std::ranges::count(sampling.stop_token_ids, id) > 0) unsent.stop_token = id;
  if (is_stop_token || unsent.stop_string) unsent.finish = FinishReason::kStop;
}

void Generation::end(FinishReason reason, std::string error) {
  Output last{.choice = choice_, .finish = reason, .error = std::move(error)};
  if (progress_ && progress_->text) last.text = progress_->text->finish();
  job_->callback(std::move(last));
}

void Generation::send() {
  Output output = std::exchange(progress().unsent, {});
  output.choice = choice_;
  if (auto& text = progress().text; text && output.finish) output.text += text->finish();
  job_->callback(std::move(output));
}

}  // namespace isobit
