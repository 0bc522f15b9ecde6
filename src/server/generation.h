// Carries the engine's events to an HTTP client, for every protocol. Events are merged while the client is busy, so a
// slow client costs no more memory than an unstreamed one and never holds up the engine.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "server/http.h"
#include "server/metrics.h"

namespace isobit {

// How a protocol words its answer. Choices are numbered across all of a call's requests. Calls never overlap.
class Reply {
 public:
  virtual ~Reply() = default;

  // The unstreamed body, from each choice's whole output.
  virtual std::string whole(std::span<const Output> choices) = 0;

  // Parts of a stream, as server-sent events.
  virtual std::string events(const Output& news) = 0;
  virtual std::string last_events() = 0;
  virtual std::string error_events(std::string_view message) = 0;
};

// What a protocol makes of a request's body.
struct Order {
  std::vector<Request> requests;
  std::unique_ptr<Reply> reply;
};

// Submits the requests and answers as they run. A client that leaves aborts them.
void generate(Engine& engine, Metrics& metrics, Order order, bool streamed, const std::shared_ptr<Exchange>& exchange);

}  // namespace isobit
