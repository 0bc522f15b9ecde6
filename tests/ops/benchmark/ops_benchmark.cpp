// Times single ops at real models' shapes: ops_benchmark cpu|cuda|portable [matmul|attention|delta|sample]...
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "base/sizes.h"
#include "ops/rig.h"

namespace isobit::testing {
namespace {

// Successive calls take turns over this many weights or caches, so that none stays in the last-level cache.
constexpr int kCopies = 6;

struct Work {
  double bytes;
  double flops;
};

void report(Rig& rig, const std::string& name, Work work, const std::function<void(int copy)>& op) {
  const int calls = rig.ops().is_asynchronous() ? 4 * kCopies : kCopies;
  const auto replay = rig.ops().capture([&] {
    for (int i = 0; i < calls; ++i) op(i % kCopies);
  });
  std::array<double, 5> seconds{};
  for (double& elapsed : seconds) {
    const auto start = std::chrono::steady_clock::now();
    replay();
    rig.ops().fence()();
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  }
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];
  fmt::print("{:44} {:9.1f} us {:6.0f} GB/s {:6.1f} TFLOP/s\n", name, median * 1e6, work.bytes / median / 1e9,
             work.flops / median / 1e12);
}

// Floats of one random megabyte, over and over.
Floats noise(size_t count, float deviation = 1) {
  const Floats some = normal_values(262'139, 1, deviation);
  Floats values(count);
  for (size_t i = 0; i < count; i += some.size())
    std::copy_n(some.begin(), std::min(some.size(), count - i), &values[i]);
  return values;
}

std::unique_ptr<Weight> consumer_of(Rig& rig, int columns) {
  return rig.ops().pack({.parts = {rig.random_matrix(1, columns, Bf16{}, 1, 1)}});
}

void time_matmuls(Rig& rig) {
  struct Layer {
    const char* name;
    int outputs;
    int inputs;
  };
  for (const auto& [name, outputs, inputs] :
       {Layer{"in", 12352, 2560}, {"out", 2560, 4096}, {"gate_up", 9216, 2560}, {"down", 2560, 9216}}) {
    const bool gated = std::string_view(name) == "gate_up";
    WeightSource source{.join = gated ? WeightSource::Join::kGateUp : WeightSource::Join::kStack};
    source.parts.assign(gated ? 2 : 1, rig.random_matrix(outputs, inputs, Bf16{}, 1, 0.02F));
    std::vector<std::unique_ptr<Weight>> weights(kCopies);
    for (auto& weight : weights) weight = rig.ops().pack(source);
    for (const int rows : {1, 16, 32, 64, 128, 256, 512, 2048}) {
      const Operand x = rig.operand(noise(size_t{1} * rows * inputs), *weights[0]);
      const Matrix out = rig.matrix(Floats(size_t{1} * rows * outputs), outputs);
      const Operand hidden = rig.operand(rows, *consumer_of(rig, outputs));
      const double size = 2.0 * source.rows() * inputs;
      report(rig, fmt::format("{} x{}", name, rows), {size, size * rows}, [&](int copy) {
        if (gated) {
          rig.ops().linear_gated(x, *weights[copy], hidden);
        } else if (outputs > inputs) {
          rig.ops().linear(x, *weights[copy], nullptr, out);
        } else {
          rig.ops().linear_add(x, *weights[copy], nullptr, out);
        }
      });
    }
  }
}

// Sequences of one length, which are either all prefilled whole or all at their last token.
struct Batch {
  int sequences;
  int length;
  bool generated;

  int rows() const { return generated ? sequences : sequences * length; }
  int pages() const { return ceil_div(length, kPageTokens); }
  StepLimits limits() const { return {std::max(rows(), 2048), 256, 32768}; }
  std::string name() const { return fmt::format("{} {} x{}", generated ? "decode at" : "prefill", length, sequences); }

  Step step(Rig& rig) const {
    std::vector<SpanPlan> plans;
    for (int i = 0; i < sequences; ++i) {
      plans.push_back({generated ? length - 1 : 0, rows() / sequences, i, std::vector<int32_t>(pages()), generated});
      std::iota(plans.back().pages.begin(), plans.back().pages.end(), i * pages());
    }
    return rig.step(plans);
  }
};

// Memory that reads as small random numbers, whether as float32, bfloat16 or float16.
std::byte* random_state(Rig& rig, std::vector<Buffer>& owner, size_t bytes) {
  static const Floats kSome = [] {
    Floats values = noise(1 << 20, 0.1F);
    for (float& value : values) value = std::bit_cast<float>(Bf16::nearest(value).bits * 0x10001U);
    return values;
  }();
  std::byte* data = owner.emplace_back(rig.ops().allocate(bytes)).get();
  size_t done = std::min(bytes, kSome.size() * sizeof(float));
  rig.ops().copy(data, kSome.data(), done);
  for (; done < bytes; done *= 2) rig.ops().copy(data + done, data, std::min(done, bytes - done));
  return data;
}

void time_attention(Rig& rig) {
  for (const auto& [name, shape] : {std::pair<const char*, AttentionShape>{"256", {16, 4, 256, true}},
                                    {"256 FP8", {16, 4, 256, true, 0, true}},
                                    {"128", {16, 8, 128, false}},
                                    {"128 FP8", {16, 8, 128, false, 0, true}},
                                    {"128 window", {16, 8, 128, false, 1024}}}) {
    for (const Batch batch : {Batch{1, 2048, false},
                              {1, 8192, false},
                              {16, 128, false},
                              {1, 200, true},
                              {32, 200, true},
                              {1, 16000, true},
                              {8, 16000, true},
                              {256, 1000, true}}) {
      std::vector<Buffer> owner;
      const size_t bytes = rig.ops().kv_page_bytes(shape) * batch.pages() * batch.sequences;
      std::byte* caches = random_state(rig, owner, bytes * kCopies);
      const Step step = batch.step(rig);
      const Norm norm{rig.upload(Floats(shape.head_dim, 1)), 1e-6F};
      Attention layer{shape, norm, norm, rig.matrix(noise(size_t{64} * step.rows, 0.7F), 64), 0.06F};
      layer.workspace = random_state(rig, owner, rig.ops().workspace_bytes(shape, batch.limits()));
      const Matrix projected = rig.matrix(noise(size_t{1} * step.rows * shape.input_columns()), shape.input_columns());
      const Operand out = rig.operand(step.rows, *consumer_of(rig, shape.output_columns()));
      const double seen = shape.window > 0 ? std::min(1.0, 1.0 * shape.window / batch.length) : 1;
      const double mean_keys = batch.length * (batch.generated ? seen : seen - seen * seen / 2);
      const Work work{static_cast<double>(bytes) * (batch.generated ? seen : 1),
                      4 * mean_keys * step.rows * shape.output_columns()};
      report(rig, fmt::format("attention {} {}", name, batch.name()), work, [&](int copy) {
        layer.cache = caches + copy * bytes;
        rig.ops().attention(step, layer, projected, out);
      });
    }
  }
}

void time_delta(Rig& rig) {
  const DeltaShape shape{16, 32, 128, 128, 4};
  for (const Batch batch :
       {Batch{1, 2048, false}, {1, 8192, false}, {16, 128, false}, {1, 200, true}, {8, 200, true}, {32, 200, true}}) {
    std::vector<Buffer> owner;
    const size_t bytes = rig.ops().delta_state_bytes(shape) * batch.sequences;
    std::byte* states = random_state(rig, owner, bytes * kCopies);
    const Step step = batch.step(rig);
    GatedDelta layer{shape, rig.upload(noise(size_t{4} * shape.conv_channels(), 0.5F)),
                     rig.upload(Floats(shape.value_heads, -3)), rig.upload(noise(shape.value_heads)),
                     Norm{rig.upload(Floats(shape.value_dim, 1)), 1e-6F}};
    layer.workspace = random_state(rig, owner, rig.ops().workspace_bytes(shape, batch.limits()));
    const Matrix projected = rig.matrix(noise(size_t{1} * step.rows * shape.input_columns()), shape.input_columns());
    const Operand out = rig.operand(step.rows, *consumer_of(rig, shape.output_columns()));
    const Work work{2.0 * static_cast<double>(bytes) + 4.0 * step.rows * shape.input_columns(),
                    6.0 * step.rows * shape.output_columns() * shape.key_dim};
    report(rig, "delta " + batch.name(), work, [&](int copy) {
      layer.states = states + copy * bytes;
      rig.ops().gated_delta(step, layer, projected, out);
    });
  }
}

void time_sampling(Rig& rig) {
  constexpr int kVocabulary = 248'320;
  for (const auto& [name, request] :
       {std::pair<const char*, SampleRequest>{"greedy", {}},
        {"20 logprobs", {.top_logprobs = 20}},
        {"temperature", {.uniform = 0.4, .temperature = 1}},
        {"top-p", {.uniform = 0.4, .temperature = 1, .top_p = 0.95F}},
        {"top-k, top-p", {.uniform = 0.4, .temperature = 1, .top_p = 0.95F, .top_k = 20}}}) {
    for (const int rows : {1, 32}) {
      const Matrix logits = rig.matrix(noise(size_t{kVocabulary} * rows, 3), kVocabulary);
      const Sampling sampling{.requests = rig.upload(std::vector(rows, request)),
                              .samples = rig.upload(std::vector<Sample>(rows))};
      report(rig, fmt::format("sample {} x{}", name, rows), {4.0 * kVocabulary * rows, 0},
             [&](int) { rig.ops().sample(logits, sampling); });
    }
  }
}

}  // namespace
}  // namespace isobit::testing

int main(int count, char** arguments) {
  using namespace isobit;
  const std::set<std::string> words(arguments + 1, arguments + count);
  for (const auto& [name, time] : {std::pair{"matmul", &testing::time_matmuls},
                                   {"attention", testing::time_attention},
                                   {"delta", testing::time_delta},
                                   {"sample", testing::time_sampling}}) {
    if (words.size() > 1 && !words.contains(name)) continue;
    for (const Dtype dtype : {Dtype::kBfloat16, Dtype::kFloat32}) {
      const GpuKernels kernels = words.contains("portable") ? GpuKernels::kPortable : GpuKernels::kBest;
      testing::Rig rig(words.contains("cpu") ? make_cpu_backend(dtype, 0) : make_gpu_backend(dtype, kernels));
      fmt::print("{}, {}\n", rig.ops().description(), dtype == Dtype::kFloat32 ? "float32" : "bfloat16");
      time(rig);
    }
  }
}
