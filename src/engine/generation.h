// One choice of one request: its tokens, what to sample for it, and when it ends.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/engine.h"
#include "engine/logit_edits.h"
#include "engine/runner.h"
#include "scheduler/scheduler.h"
#include "text/text_stream.h"

namespace isobit {

// A request that has been checked, with its defaults filled in. Its choices share it.
struct Job {
  RequestId id;
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  int max_new_tokens;
  uint64_t seed;
  std::vector<int32_t> stop_tokens;  // sorted: the request's, and the model's unless ignore_eos
  const Tokenizer* tokenizer;        // null if there is to be no text
  OutputCallback callback;
};

// What one step samples for a generation, in this order.
struct Harvest {
  int prompt_scores = 0;
  bool next_token = false;
  bool reaches_end = false;

  int samples() const { return prompt_scores + (next_token ? 1 : 0); }
};

class Generation {
 public:
  Generation(std::shared_ptr<const Job> job, int choice) : job_(std::move(job)), choice_(choice) {}

  const Job& job() const { return *job_; }
  bool needs_each_token_at_once() const { return progress_ && progress_->edits.depend_on_output(); }

  Harvest add_to(Batch& batch, const Work& work);
  // Reports what is new. Returns whether the choice has ended.
  bool receive(const Harvest& harvest, std::span<const Sample> samples);
  void end(FinishReason reason, std::string error = {});

 private:
  // Made at the first step, so that a waiting choice costs next to nothing.
  struct Progress {
    LogitEdits edits;
    std::optional<TextStream> text;
    std::vector<int32_t> output;
    int scores_planned = 0;
    Output unsent;
  };

  Progress& progress();
  int32_t token_at(int position);
  void request_next_token(Batch& batch, const Work& work);
  void accept(const Sample& sample);
  void send();

  std::shared_ptr<const Job> job_;
  int choice_;
  std::unique_ptr<Progress> progress_;
};

}  // namespace isobit
