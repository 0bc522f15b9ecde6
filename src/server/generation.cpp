#include "server/generation.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

namespace isobit {
namespace {

// Wording more logprobs and experts than this would hold up the other streams, so a worker does it.
constexpr size_t kMaxNumbersOnIoThread = 256;

void merge(Output& into, Output&& news) {
  into.text += news.text;
  std::ranges::move(news.tokens, std::back_inserter(into.tokens));
  into.routed_experts = std::move(news.routed_experts);
  into.finish = news.finish;
  into.stop_string = std::move(news.stop_string);
  into.stop_token = news.stop_token;
}

size_t count_logprobs(const std::vector<OutputToken>& tokens) {
  return tokens.empty() ? 0 : tokens.size() * (1 + tokens.front().top.size());
}

class Generation : public std::enable_shared_from_this<Generation> {
 public:
  Generation(Engine& engine, Metrics& metrics, Order order, bool streamed, std::shared_ptr<Exchange> exchange)
      : engine_(engine),
        metrics_(metrics),
        requests_(std::move(order.requests)),
        reply_(std::move(order.reply)),
        streamed_(streamed),
        exchange_(std::move(exchange)) {}

  void start() {
    std::vector<OutputCallback> callbacks;
    callbacks.reserve(requests_.size());
    for (const Request& request : requests_) {
      callbacks.emplace_back([self = shared_from_this(), first = unfinished_](Output news) {
        news.choice += first;
        self->receive(std::move(news));
      });
      unfinished_ += request.sampling.n;
      timelines_.resize(unfinished_, {exchange_->arrival(), static_cast<int>(request.prompt.size())});
    }
    ids_ = engine_.submit(std::move(requests_), std::move(callbacks));
    exchange_->on_leave([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->abort();
    });
    streamed_ ? send("") : resume();
  }

 private:
  // On the engine's thread.
  void receive(Output news) {
    std::unique_lock lock(mutex_);
    metrics_.record(news, timelines_[news.choice]);
    if (news.finish) --unfinished_;
    if (news.finish == FinishReason::kError && !error_) error_ = news.error;
    pending_numbers_ += count_logprobs(news.tokens) + count_logprobs(news.prompt_tokens) + news.routed_experts.size();
    if (const auto earlier = pending_.find(news.choice); earlier != pending_.end()) {
      merge(earlier->second, std::move(news));
    } else {
      pending_.emplace(news.choice, std::move(news));
    }
    if (!busy_) schedule(std::move(lock));
  }

  void resume() { schedule(std::unique_lock(mutex_)); }

  void schedule(std::unique_lock<std::mutex> lock) {
    busy_ = error_ || (streamed_ ? !pending_.empty() : unfinished_ == 0);
    if (!busy_) return;
    const Thread thread = pending_numbers_ > kMaxNumbersOnIoThread ? Thread::kWorker : Thread::kIo;
    lock.unlock();
    exchange_->run_on(thread, [self = shared_from_this()] { self->flush(); });
  }

  void flush() {
    std::unique_lock lock(mutex_);
    std::map<int, Output> taken = std::exchange(pending_, {});
    pending_numbers_ = 0;
    const std::optional<std::string> error = error_;
    const bool finished = unfinished_ == 0;
    lock.unlock();

    if (error) {
      abort();
      if (!streamed_) throw HttpError(500, *error);
      return exchange_->stream(reply_->error_events(*error), nullptr);
    }
    if (!streamed_) {
      std::vector<Output> choices;
      choices.reserve(taken.size());
      for (auto& [choice, output] : taken) choices.push_back(std::move(output));
      return exchange_->respond({.body = reply_->whole(choices)});
    }
    std::string events;
    for (const auto& [choice, news] : taken) events += reply_->events(news);
    finished ? exchange_->stream(events + reply_->last_events(), nullptr) : send(std::move(events));
  }

  void send(std::string events) {
    exchange_->stream(std::move(events), [self = shared_from_this()] { self->resume(); });
  }

  void abort() {
    {
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = "the request was aborted";  // spares wording an answer that nobody will read
    }
    for (const RequestId id : ids_) engine_.abort(id);
  }

  Engine& engine_;
  Metrics& metrics_;
  std::vector<Request> requests_;  // until they are submitted
  const std::unique_ptr<Reply> reply_;
  const bool streamed_;
  const std::shared_ptr<Exchange> exchange_;
  std::vector<RequestId> ids_;

  std::mutex mutex_;
  std::vector<Metrics::Timeline> timelines_;
  std::map<int, Output> pending_;
  size_t pending_numbers_ = 0;
  int unfinished_ = 0;
  std::optional<std::string> error_;
  bool busy_ = true;  // starting, wording or sending; whoever is will call resume
};

}  // namespace

void generate(Engine& engine, Metrics& metrics, Order order, bool streamed, const std::shared_ptr<Exchange>& exchange) {
  const bool compiles_grammar =
      std::ranges::any_of(order.requests, [](const Request& it) { return it.sampling.constraint.has_value(); });
  const auto generation = std::make_shared<Generation>(engine, metrics, std::move(order), streamed, exchange);
  compiles_grammar ? exchange->run_on(Thread::kSlowWorker, [generation] { generation->start(); }) : generation->start();
}

}  // namespace isobit
