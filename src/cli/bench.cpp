#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "engine/inspect.h"
#include "server/request_fields.h"
#include "server/routes.h"

namespace isobit {
namespace {

using Clock = std::chrono::steady_clock;
using Route = std::vector<int16_t>;

constexpr int kWarmUpSteps = 8;

// One timed stretch of work, and the least that it had to read and compute.
struct Measurement {
  double seconds = 0;
  double tokens = 0;
  double bytes = 0;
  double flops = 0;

  double per_second(double amount) const { return amount / seconds; }
};

// The share of all layers' experts that the sequences' tokens at positions [first, end) choose between them.
double share_chosen(const EngineInfo& info, const std::vector<Route>& routes, size_t first, size_t end) {
  if (info.expert_layers == 0) return 0;
  const size_t row = size_t{1} * info.expert_layers * info.experts_per_token;
  std::vector<bool> chosen(size_t{1} * info.expert_layers * info.experts);
  for (const Route& route : routes) {
    for (size_t i = first * row; i < std::min(end * row, route.size()); ++i) {
      chosen[i % row / info.experts_per_token * info.experts + route[i]] = true;
    }
  }
  return static_cast<double>(std::ranges::count(chosen, true)) / static_cast<double>(chosen.size());
}

// Follows a batch. Its window opens when the last sequence has its first token, so that no prefill is left, and closes
// `steps` tokens of that sequence later.
class Timeline {
 public:
  struct Mark {
    Clock::time_point time;
    int64_t tokens = 0;     // so far, over all sequences
    int64_t positions = 0;  // the sum of those tokens' places in their outputs
  };

  Timeline(int batch, int steps) : generated_(batch), steps_(steps) {}

  void record(int sequence, const Output& news) {
    const std::scoped_lock lock(mutex_);
    now_.time = Clock::now();
    for (size_t i = 0; i < news.tokens.size(); ++i) {
      const int position = generated_[sequence]++;
      ++now_.tokens;
      now_.positions += position;
      if (position == 0 && ++started_ == std::ssize(generated_)) {
        opened_ = now_;
        pacer_ = sequence;
      }
      if (sequence == pacer_ && position == steps_ && finished_ == 0) closed_ = now_;
    }
    if (news.finish == FinishReason::kError) error_ = news.error;
    if (!news.routed_experts.empty()) routes_.push_back(news.routed_experts);
    if (news.finish) ++finished_;
    if (closed_ || finished_ > 0) changed_.notify_one();
  }

  // Waits for the window to close, ends the batch, and returns the window's two ends.
  std::pair<Mark, Mark> finish(Engine& engine, std::span<const RequestId> ids) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || finished_ > 0; });
    lock.unlock();
    for (const RequestId id : ids) engine.abort(id);
    lock.lock();
    changed_.wait(lock, [&] { return finished_ == std::ssize(generated_); });
    require(error_.empty(), "{}", error_);
    require(closed_.has_value(),
            "the {} sequences did not all decode together for {} steps; raise --max-model-len or "
            "--max-num-batched-tokens, or lower --decode, --context or --decode-tokens",
            ids.size(), steps_);
    return {opened_, *closed_};
  }

  // Each sequence's Output::routed_experts, once the batch has ended.
  std::vector<Route> take_routes() { return std::move(routes_); }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> generated_;
  int steps_;
  int started_ = 0;
  int finished_ = 0;
  int pacer_ = -1;
  Mark now_;
  Mark opened_;
  std::optional<Mark> closed_;
  std::string error_;
  std::vector<Route> routes_;
};

class Bench {
 public:
  Bench(Engine& engine, const SamplingFlags& flags)
      : engine_(engine), cost_(engine.info().cost), sampling_(flags.over(engine.info().default_sampling)) {
    sampling_.ignore_eos = true;
    sampling_.detokenize = engine.info().has_tokenizer;
  }

  const SamplingParams& sampling() const { return sampling_; }

  // A warm-up also counts the experts that a step reads, so that the timed runs need not copy their routing.
  void warm_up_prefill(int length) {
    expert_share_ = share_chosen(engine_.info(), run_batch(1, length, 0, 1, Routes::kKept).routes, 0, length);
  }

  void warm_up_decode(int batch, int context, int steps) {
    const Window window = run_decode(batch, context, steps, Routes::kKept);
    expert_share_ = 0;
    for (int position = context; position < context + steps; ++position) {
      expert_share_ += share_chosen(engine_.info(), window.routes, position, position + 1) / steps;
    }
  }

  double expert_share() const { return expert_share_; }

  // From submitting one prompt to its first token.
  Measurement prefill(int length) {
    const Window window = run_batch(1, length, 0, 1, Routes::kDropped);
    const double tokens = length;
    const double pairs = tokens * (tokens + 1) / 2;
    const double beyond = std::max(0, length - cost_.window);
    const double window_pairs = pairs - beyond * (beyond + 1) / 2;
    return {.seconds = seconds(window.opened.time - window.submitted),
            .tokens = tokens,
            .bytes = step_bytes() + cost_.state_bytes +
                     tokens * (cost_.kv_bytes_per_token + cost_.window_kv_bytes_per_token),
            .flops = tokens * cost_.flops_per_token + pairs * cost_.flops_per_key +
                     window_pairs * cost_.window_flops_per_key + cost_.flops_per_logit_row};
  }

  Measurement decode(int batch, int context, int steps) {
    const Window window = run_decode(batch, context, steps, Routes::kDropped);
    const auto tokens = static_cast<double>(window.closed.tokens - window.opened.tokens);
    const double keys = tokens * context + static_cast<double>(window.closed.positions - window.opened.positions);
    const double window_keys = std::min(keys, tokens * cost_.window);
    return {.seconds = seconds(window.closed.time - window.opened.time),
            .tokens = tokens,
            .bytes = steps * step_bytes() + tokens * cost_.state_bytes + keys * cost_.kv_bytes_per_token +
                     window_keys * cost_.window_kv_bytes_per_token,
            .flops = tokens * (cost_.flops_per_token + cost_.flops_per_logit_row) + keys * cost_.flops_per_key +
                     window_keys * cost_.window_flops_per_key};
  }

 private:
  enum class Routes : bool { kDropped, kKept };

  struct Window {
    Clock::time_point submitted;
    Timeline::Mark opened;
    Timeline::Mark closed;
    std::vector<Route> routes;
  };

  double step_bytes() const { return cost_.weight_bytes + expert_share_ * cost_.expert_bytes; }

  Window run_decode(int batch, int context, int steps, Routes routes) {
    // The first sequences decode while the last are prefilled, so they need room to run on until they are aborted.
    const int64_t head_start = int64_t{batch} * ceil_div(context, 32);
    const auto max_tokens = static_cast<int>(std::min<int64_t>(head_start + steps + 1, engine_.info().max_model_len));
    const int64_t preemptions = engine_.stats().preemptions;
    Window window = run_batch(batch, context, steps, max_tokens, routes);
    require(engine_.stats().preemptions == preemptions,
            "the cache of {} tokens cannot hold {} sequences; lower --decode or --context", engine_.info().cache_tokens,
            batch);
    return window;
  }

  static double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

  Window run_batch(int batch, int length, int steps, int max_tokens, Routes routes) {
    const auto timeline = std::make_shared<Timeline>(batch, steps);
    std::vector<Request> requests;
    std::vector<OutputCallback> callbacks;
    for (int sequence = 0; sequence < batch; ++sequence) {
      Request& request = requests.emplace_back(Request{std::vector<int32_t>(length), sampling_});
      request.sampling.max_tokens = max_tokens;
      request.return_routed_experts = routes == Routes::kKept && engine_.info().expert_layers > 0;
      // No prompt repeats, so that no cache can help.
      for (int32_t& id : request.prompt)
        id = static_cast<int32_t>(random_bits(0, drawn_++) % engine_.info().vocab_size);
      callbacks.emplace_back([timeline, sequence](const Output& news) { timeline->record(sequence, news); });
    }
    const Clock::time_point submitted = Clock::now();
    const auto [opened, closed] = timeline->finish(engine_, engine_.submit(std::move(requests), std::move(callbacks)));
    return {submitted, opened, closed, timeline->take_routes()};
  }

  Engine& engine_;
  ModelCost cost_;
  SamplingParams sampling_;
  uint64_t drawn_ = 0;
  double expert_share_ = 0;
};

void check_fit(const BenchCommand& command, const EngineInfo& info) {
  for (const int length : command.prefill) {
    require(length < info.max_model_len, "--prefill {} does not fit in the context of {} tokens", length,
            info.max_model_len);
  }
  const int64_t length = int64_t{command.context} + command.decode_tokens + 1;
  for (const int batch : command.decode) {
    require(length <= info.max_model_len, "--context and --decode-tokens need {} tokens, but the context holds {}",
            length, info.max_model_len);
    require(batch <= info.max_num_seqs && batch * length <= info.cache_tokens,
            "--decode {} needs {} tokens of cache, but there is room for {} tokens in {} sequences", batch,
            batch * length, info.cache_tokens, info.max_num_seqs);
  }
}

// The median run's figures, and every run's speed.
Json summarize(const BenchCommand& command, Json row, const std::function<Measurement()>& measure) {
  std::vector<Measurement> runs(command.repeats);
  std::ranges::generate(runs, measure);
  const auto speed = [](const Measurement& run) { return run.per_second(run.tokens); };
  std::ranges::sort(runs, {}, speed);
  const Measurement& median = runs[(runs.size() - 1) / 2];
  const double gbps = median.per_second(median.bytes) / 1e9;
  const double tflops = median.per_second(median.flops) / 1e12;
  row.update({{"tokens_per_second", speed(median)}, {"gb_per_second", gbps}, {"tflops", tflops}});
  if (command.peak_gbps || command.peak_tflops) {
    row["share_of_limit"] = std::max(command.peak_gbps ? gbps / *command.peak_gbps : 0,
                                     command.peak_tflops ? tflops / *command.peak_tflops : 0);
  }
  for (const Measurement& run : runs) row["runs"].push_back(speed(run));
  return row;
}

void print_row(const Json& row, bool is_first) {
  const bool has_share = row.contains("share_of_limit");
  if (is_first) {
    fmt::print("{:<8}{:>6}{:>8}{:>12}{:>22}{:>10}{:>10}{}\n", "test", "batch", "prompt", "tokens/s", "range", "GB/s",
               "TFLOP/s", has_share ? "  of limit" : "");
  }
  const auto number = [](const Json& value) { return value.get<double>(); };
  fmt::print("{:<8}{:>6}{:>8}{:>12.1f}{:>22}{:>10.1f}{:>10.3f}{}\n", row["test"].get<std::string>(),
             number(row["batch"]), number(row["prompt_tokens"]), number(row["tokens_per_second"]),
             fmt::format("{:.1f}-{:.1f}", number(row["runs"].front()), number(row["runs"].back())),
             number(row["gb_per_second"]), number(row["tflops"]),
             has_share ? fmt::format("{:>9.0f}%", 100 * number(row["share_of_limit"])) : "");
  std::fflush(stdout);
}

}  // namespace

void run(BenchCommand command, EngineOptions options) {
  if (options.load_format == "auto" && is_built_in_model(options.model)) options.load_format = "dummy";
  options.enable_prefix_caching = false;
  for (const int batch : command.decode) options.max_num_seqs = std::max(options.max_num_seqs, batch);
  Engine engine(options);
  report_engine(engine.info());
  if (command.prefill.empty() && command.decode.empty()) {
    command.prefill = {engine.info().on_gpu ? 2048 : 512};
    command.decode = {1, engine.info().on_gpu ? 32 : 8};
  }
  check_fit(command, engine.info());

  Bench bench(engine, command.sampling);
  Json results = Json::array();
  const auto add = [&](std::string_view test, int batch, int length, const std::function<Measurement()>& measure) {
    results.push_back(summarize(command, {{"test", test}, {"batch", batch}, {"prompt_tokens", length}}, measure));
    if (engine.info().expert_layers > 0) results.back()["share_of_experts"] = bench.expert_share();
    if (!command.json) print_row(results.back(), results.size() == 1);
  };
  for (const int length : command.prefill) {
    bench.warm_up_prefill(length);
    add("prefill", 1, length, [&] { return bench.prefill(length); });
  }
  for (const int batch : command.decode) {
    bench.warm_up_decode(batch, command.context, std::min(kWarmUpSteps, command.decode_tokens));
    add("decode", batch, command.context, [&] { return bench.decode(batch, command.context, command.decode_tokens); });
  }
  if (!command.json) return;
  const SamplingParams& sampling = bench.sampling();
  const Json report = {
      {"engine", describe_engine(engine.info())},
      {"load_format", options.load_format},
      {"sampling", {{"temperature", sampling.temperature}, {"top_p", sampling.top_p}, {"top_k", sampling.top_k}}},
      {"decode_tokens", command.decode_tokens},
      {"results", results}};
  fmt::print("{}\n", to_text(report));
}

}  // namespace isobit
