#include "engine/generation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"

namespace isobit {
namespace {

OutputToken to_output(const Sample& sample, int alternatives, bool has_rank) {
  OutputToken token{.id = sample.token.id, .logprob = sample.token.logprob, .rank = has_rank ? sample.rank : 0};
  for (const ScoredToken& top : std::span(sample.top).first(alternatives)) {
    if (top.logprob != -INFINITY) token.top.push_back({top.id, top.logprob});
  }
  return token;
}

void require_number(const OutputToken& token) {
  require(!std::isnan(token.logprob),
          "the model computed a logit that is not a number (NaN); its weights may be damaged");
}

int end_of(const Span& span) { return span.position + span.rows; }

}  // namespace

void Generation::start(int cached_tokens) {
  const SamplingParams& sampling = job_->sampling;
  const std::chrono::duration<double> queued = std::chrono::steady_clock::now() - job_->submitted;
  progress_ = std::make_unique<Progress>(Progress{cached_tokens, queued.count(), LogitEdits(sampling, job_->prompt)});
  if (sampling.prompt_logprobs) progress_->scores = std::make_shared<std::vector<OutputToken>>();
  if (job_->grammar) progress_->matcher.emplace(job_->grammar, job_->stop_tokens);
  if (job_->tokenizer != nullptr) {
    progress_->text.emplace(*job_->tokenizer, TextStream::Options{.stop = sampling.stop,
                                                                  .include_stop = sampling.include_stop_str_in_output,
                                                                  .skip_special_tokens = sampling.skip_special_tokens});
  }
}

int32_t Generation::token_at(int position) const {
  if (position < std::ssize(job_->prompt)) return job_->prompt[position];
  const size_t index = position - job_->prompt.size();
  return index < progress_->output.size() ? progress_->output[index] : kLastSampled;
}

Harvest Generation::add_to(Batch& batch, const Work& work) {
  if (!has_started()) start(work.position);
  Harvest harvest{.id = work.id,
                  .span = static_cast<int>(batch.spans.size()),
                  .first_sample = static_cast<int>(batch.requests.size()),
                  .reaches_end = work.reaches_end};
  const int first_row = static_cast<int>(batch.tokens.size());
  const int end = work.position + work.rows;
  for (int position = work.position; position < end; ++position) {
    batch.tokens.push_back({token_at(position), position, harvest.span});
  }
  batch.spans.push_back({first_row, work.rows, work.position, work.slot, static_cast<int32_t>(batch.pages.size())});
  const auto add_table = [&](std::vector<int32_t>& tables, std::span<const int32_t> table) {
    if (!table.empty()) tables.insert(tables.end(), table.begin(), table.begin() + ceil_div(end, kPageTokens));
  };
  add_table(batch.pages, work.pages);
  add_table(batch.window_pages, work.window_pages);
  if (work.generated) {
    ++batch.generated_spans;
    batch.generated_rows += work.rows;
  }
  if (job_->returns_experts) batch.logged_spans.push_back(harvest.span);

  if (const std::optional<int> alternatives = job_->sampling.prompt_logprobs) {
    // A prompt that is recomputed after preemption is not scored again.
    for (int& position = progress_->scores_planned; position < end && position + 1 < std::ssize(job_->prompt);
         ++position) {
      batch.sampled_rows.push_back(first_row + position - work.position);
      batch.requests.push_back({.given = job_->prompt[position + 1], .top_logprobs = *alternatives});
      ++harvest.prompt_scores;
    }
  }
  if (work.reaches_end) request_next_token(batch, harvest, work.slot);
  return harvest;
}

Harvest Generation::fork(Batch& batch, const Fork& fork, const Generation& source) {
  start(source.progress_->cached_tokens);
  progress_->scores = source.progress_->scores;
  progress_->scores_planned = source.progress_->scores_planned;
  Harvest harvest{
      .id = fork.id, .span = fork.work, .first_sample = static_cast<int>(batch.requests.size()), .reaches_end = true};
  request_next_token(batch, harvest, fork.slot);
  return harvest;
}

void Generation::request_next_token(Batch& batch, Harvest& harvest, int slot) const {
  harvest.next_token = job_->max_new_tokens > 0;
  if (!harvest.next_token) return;
  const SamplingParams& sampling = job_->sampling;
  const Span& span = batch.spans[harvest.span];
  batch.sampled_rows.push_back(span.first_row + span.rows - 1);
  batch.requests.push_back({.uniform = to_uniform(random_bits(random_bits(job_->seed, choice_), end_of(span))),
                            .temperature = sampling.temperature,
                            .min_p = sampling.min_p,
                            .top_p = sampling.top_p,
                            .top_k = std::max(sampling.top_k, 0),
                            .top_logprobs = sampling.logprobs,
                            .slot = slot,
                            .processed_logprobs = job_->processed_logprobs});
}

void Generation::steer(Batch& batch, const Harvest& harvest, int vocab_size) {
  if (!harvest.next_token) return;
  SampleRequest& request = batch.requests[harvest.first_sample + harvest.prompt_scores];
  const bool may_stop = end_of(batch.spans[harvest.span]) - std::ssize(job_->prompt) >= job_->sampling.min_tokens;
  std::optional<GrammarMatcher>& matcher = progress_->matcher;

  request.first_edit = static_cast<int32_t>(batch.edits.size());
  progress_->edits.append_to(batch.edits, may_stop || matcher ? std::span<const int32_t>() : job_->stop_tokens);
  request.edits = static_cast<int32_t>(batch.edits.size()) - request.first_edit;
  if (!matcher) return;
  request.mask = static_cast<int32_t>(batch.masks.size());
  batch.masks.resize(batch.masks.size() + mask_words(vocab_size));
  matcher->fill_mask(std::span(batch.masks).subspan(request.mask), may_stop);
}

std::optional<Output> Generation::receive(const Harvest& harvest, std::span<const Sample> samples) {
  samples = samples.subspan(harvest.first_sample, harvest.samples());
  auto& scores = progress_->scores;
  for (const Sample& sample : samples.first(harvest.prompt_scores)) {
    scores->push_back(to_output(sample, job_->sampling.prompt_logprobs.value_or(0), true));
  }
  if (!harvest.reaches_end) return std::nullopt;

  Output output;
  if (const auto all = std::exchange(scores, nullptr)) {
    std::ranges::for_each(*all, require_number);
    output.prompt_tokens = *all;
  }
  if (harvest.next_token) accept(samples.back(), output);
  if (!output.finish && std::ssize(progress_->output) == job_->max_new_tokens) output.finish = FinishReason::kLength;
  return complete(std::move(output));
}

void Generation::accept(const Sample& sample, Output& output) {
  const SamplingParams& sampling = job_->sampling;
  const int32_t id = sample.token.id;
  require_number(output.tokens.emplace_back(to_output(sample, sampling.logprobs, sampling.logprobs > 0)));
  const bool grammar_ends = progress_->matcher && progress_->matcher->accept(id);
  progress_->output.push_back(id);
  progress_->edits.count_output(id);

  const bool is_stop_token = std::ranges::binary_search(job_->stop_tokens, id);
  if (auto& text = progress_->text; text && (!is_stop_token || sampling.include_stop_str_in_output)) {
    output.text = text->push(id, std::ssize(progress_->output) > sampling.min_tokens);
    output.stop_string = text->stopped_at();
  }
  if (is_stop_token && std::ranges::count(sampling.stop_token_ids, id) > 0) output.stop_token = id;
  if (is_stop_token || output.stop_string || grammar_ends) output.finish = FinishReason::kStop;
}

Output Generation::end(FinishReason reason, std::string error) {
  return complete({.finish = reason, .error = std::move(error)});
}

Output Generation::complete(Output output) {
  output.choice = choice_;
  if (!has_started()) return output;
  output.cached_tokens = progress_->cached_tokens;
  output.queued_seconds = progress_->queued_seconds;
  if (output.finish) output.routed_experts = std::move(progress_->routed_experts);
  if (output.finish && progress_->text) output.text += progress_->text->finish();
  return output;
}

}  // namespace isobit
