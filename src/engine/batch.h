// A step and what to sample from it, on the host.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/sampling.h"
#include "ops/step.h"
#include "scheduler/plan.h"

namespace isobit {

struct Batch {
  std::vector<Copy> copies;
  std::vector<Token> tokens;
  std::vector<Span> spans;
  std::vector<int32_t> pages;
  std::vector<int32_t> window_pages;  // empty, or entry for entry beside `pages`
  int generated_rows = 0;
  int generated_spans = 0;
  std::vector<int> logged_spans;  // whose chosen experts are wanted

  std::vector<int32_t> sampled_rows;
  std::vector<SampleRequest> requests;  // one for each of those rows
  // In the order of the requests. These may be added once the forward pass has been launched.
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;
};

}  // namespace isobit
