// Prints this machine's memory bandwidth and float32 rate, as JSON: cpu_limits [THREADS]
#include <fmt/core.h>
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/thread_pool.h"

namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr size_t kLanes = hn::MaxLanes(kFloats);
constexpr size_t kBytes = size_t{2} << 30;
constexpr int kChains = 12;
constexpr int kRounds = 10'000'000;

// Several streams at once are faster than one.
float read(const float* values, size_t count, size_t streams) {
  auto sum = hn::Zero(kFloats);
  const size_t length = count / streams / 1024 * 1024 - 256;  // which puts the streams in different cache sets
  for (size_t i = 0; i < length; i += 2 * kLanes) {
    for (const float* next = values + i; next < values + streams * length; next += length) {
      hwy::Prefetch(next + 128);
      sum = hn::Or(sum, hn::Or(hn::LoadU(kFloats, next), hn::LoadU(kFloats, next + kLanes)));
    }
  }
  return hn::ReduceSum(kFloats, sum);
}

float multiply_and_add(float factor) {
  hn::Vec<decltype(kFloats)> sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = hn::Iota(kFloats, i);
  const auto factors = hn::Set(kFloats, factor);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
    for (auto& sum : sums) sum = hn::MulAdd(factors, factors, sum);
  }
  float total = 0;
  for (const auto& sum : sums) total += hn::ReduceSum(kFloats, sum);
  return total;
}

template <typename Work>
double best_seconds(isobit::cpu::ThreadPool& pool, const Work& work) {
  double best = 1e9;
  for (int run = 0; run < 9; ++run) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(pool.threads(),
             [&](int task, int /*thread*/) { [[maybe_unused]] const volatile float kept = work(task); });
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count > 1 ? std::stoi(arguments[1]) : isobit::cpu::usable_cores();
  const isobit::Buffer memory = isobit::make_cpu_backend(isobit::Dtype::kAuto, 1)->allocate(kBytes);
  std::memset(memory.get(), 1, kBytes);
  const auto* values = reinterpret_cast<const float*>(memory.get());
  const size_t share = kBytes / sizeof(float) / threads / 1024 * 1024;

  isobit::cpu::ThreadPool pool(threads);
  double reading = 1e9;
  for (const size_t streams : {1, 2, 4, 8}) {
    reading = std::min(reading, best_seconds(pool, [&](int i) { return read(values + i * share, share, streams); }));
  }
  const double computing = best_seconds(pool, [](int i) { return multiply_and_add(static_cast<float>(i)); });
  fmt::print("{{\"threads\": {}, \"gb_per_second\": {:.1f}, \"tflops\": {:.4f}}}\n", threads, kBytes / reading / 1e9,
             2.0 * kLanes * kChains * kRounds * threads / computing / 1e12);
}
