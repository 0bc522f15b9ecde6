// One choice of one request: its tokens, what to sample for it, and when it ends.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/batch.h"
#include "engine/job.h"
#include "engine/logit_edits.h"
#include "text/text_stream.h"

namespace isobit {

// What one step does for a generation. Its samples are consecutive: scores of the prompt, and then the next token.
struct Harvest {
  SequenceId id;
  int span;
  int first_sample;
  int prompt_scores = 0;
  bool next_token = false;
  bool reaches_end = false;

  int samples() const { return prompt_scores + (next_token ? 1 : 0); }
};

class Generation {
 public:
  Generation(std::shared_ptr<const Job> job, int choice) : job_(std::move(job)), choice_(choice) {}

  const std::shared_ptr<const Job>& job() const { return job_; }
  bool has_started() const { return progress_ != nullptr; }

  Harvest add_to(Batch& batch, const Work& work);
  // Starts from the prompt that `source` ends in this batch.
  Harvest fork(Batch& batch, const Fork& fork, const Generation& source);

  // If so, `steer` must wait until the last token has been received.
  bool depends_on_output() const { return progress_->matcher || progress_->edits.depend_on_output(); }
  // Adds the next token's penalties, biases and mask.
  void steer(Batch& batch, const Harvest& harvest, int vocab_size);

  std::vector<int16_t>& routed_experts() { return progress_->routed_experts; }
  // What is new, if anything. This and `steer` raise an Error for a fault that concerns this choice alone.
  std::optional<Output> receive(const Harvest& harvest, std::span<const Sample> samples);
  Output end(FinishReason reason, std::string error = {});

 private:
  // Made at the first step, so that a waiting choice costs next to nothing.
  struct Progress {
    int cached_tokens;
    double queued_seconds;
    LogitEdits edits;
    std::optional<TextStream> text;
    std::optional<GrammarMatcher> matcher;
    std::vector<int32_t> output;
    int scores_planned = 0;
    std::shared_ptr<std::vector<OutputToken>> scores;  // of the prompt, until they are sent; forks share them
    std::vector<int16_t> routed_experts;
  };

  void start(int cached_tokens);
  int32_t token_at(int position) const;
  void request_next_token(Batch& batch, Harvest& harvest, int slot) const;
  void accept(const Sample& sample, Output& output);
  Output complete(Output output);

  std::shared_ptr<const Job> job_;
  int choice_;
  std::unique_ptr<Progress> progress_;
};

}  // namespace isobit
