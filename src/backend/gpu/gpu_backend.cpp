#include "backend/gpu/gpu_backend.h"

#include <fmt/core.h>

#include <type_traits>

#include "backend/gpu/ops.h"
#include "base/error.h"

namespace isobit::gpu {
namespace {

// Shares a handle of the runtime, and destroys it with the last owner.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

class GpuBackend final : public Backend {
 public:
  GpuBackend(Dtype dtype, GpuKernels kernels) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "describe itself");
    name_ = properties.name;
    const bool best = kernels == GpuKernels::kBest;
    constexpr size_t kCommonSharedBytes = 99 << 10;
    device_ = {.dtype = dtype,
               .multiprocessors = properties.multiProcessorCount,
               .max_shared_bytes = best ? properties.sharedMemPerBlockOptin : kCommonSharedBytes,
               .overlaps_launches = compiled_architecture() >= 90,
               .hopper = best && ISOBIT_HOPPER_KERNELS && properties.major == 9};
    check(cudaStreamCreateWithFlags(&device_.stream, cudaStreamNonBlocking), "create a stream");
    stream_.reset(device_.stream, cudaStreamDestroy);
    uploader_ = Uploader(device_.stream);
    device_.counters = reinterpret_cast<int*>(counters_.get());
    check(cudaMemsetAsync(device_.counters, 0, sizeof(int) * kCounters, device_.stream), "clear memory");
  }

  std::string description() const override { return name_; }

  MemoryInfo memory() const override {
    MemoryInfo info{};
    check(cudaMemGetInfo(&info.free, &info.total), "report its memory");
    return info;
  }

  Buffer allocate(size_t bytes) override { return gpu::allocate(bytes); }

  Buffer allocate_staging(size_t bytes) override { return allocate_pinned(bytes); }

  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device_.stream), "copy memory");
  }

  bool is_asynchronous() const override { return true; }

  std::function<void()> fence() override {
    cudaEvent_t created = nullptr;
    check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "create an event");
    const Owned<cudaEvent_t> event(created, cudaEventDestroy);
    check(cudaEventRecord(created, device_.stream), "record an event");
    return [event] { check(cudaEventSynchronize(event.get()), "run a step"); };
  }

  std::function<void()> capture(std::function<void()> ops) override {
    check(cudaStreamBeginCapture(device_.stream, cudaStreamCaptureModeRelaxed), "start a graph");
    cudaGraph_t recorded = nullptr;
    try {
      ops();
    } catch (...) {
      if (cudaStreamEndCapture(device_.stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
      throw;
    }
    check(cudaStreamEndCapture(device_.stream, &recorded), "record a graph");
    const Owned<cudaGraph_t> recording(recorded, cudaGraphDestroy);
    cudaGraphExec_t built = nullptr;
    check(cudaGraphInstantiate(&built, recorded, 0), "build a graph");
    return [graph = Owned<cudaGraphExec_t>(built, cudaGraphExecDestroy), stream = stream_] {
      check(cudaGraphLaunch(graph.get(), stream.get()), "launch a graph");
    };
  }

  WeightPlan plan(const WeightSource& source) const override { return gpu::plan(device_, source); }
  std::unique_ptr<Weight> pack(const WeightSource& source) override { return gpu::pack(device_, uploader_, source); }
  size_t operand_bytes(int rows, int columns) const override { return gpu::operand_bytes(rows, columns); }
  size_t kv_page_bytes(const AttentionShape& shape) const override { return gpu::kv_page_bytes(device_, shape); }
  size_t delta_state_bytes(const DeltaShape& shape) const override { return gpu::delta_state_bytes(shape); }
  size_t workspace_bytes(const AttentionShape& shape, const StepLimits& limits) const override {
    return gpu::workspace_bytes(device_, shape, limits);
  }
  size_t workspace_bytes(const DeltaShape& shape, const StepLimits& limits) const override {
    return gpu::workspace_bytes(device_, shape, limits);
  }
  size_t workspace_bytes(const MixtureShape& shape, const StepLimits& limits) const override {
    return gpu::workspace_bytes(shape, limits);
  }

  void embed(const Step& step, const int32_t* last_sampled, const Weight& table, float scale, Matrix out) override {
    gpu::embed(device_, step, last_sampled, table, scale, out);
  }
  void add_normed(Matrix x, const Norm& norm, Matrix residual) override { gpu::add_normed(device_, x, norm, residual); }
  void rms_norm(Matrix x, const int32_t* rows, const Norm& norm, Operand out) override {
    gpu::rms_norm(device_, x, rows, norm, out);
  }
  void linear(Operand x, const Weight& weight, const float* bias, Matrix out) override {
    gpu::linear(device_, x, weight, bias, out);
  }
  void linear_add(Operand x, const Weight& weight, const float* bias, Matrix residual) override {
    gpu::linear_add(device_, x, weight, bias, residual);
  }
  void linear_gated(Operand x, const Weight& gate_up, Operand out) override {
    gpu::linear_gated(device_, x, gate_up, out);
  }
  void mix_experts(const Mixture& layer, Matrix router_logits, Matrix residual) override {
    gpu::mix_experts(device_, layer, router_logits, residual);
  }
  void rope_rotations(const Step& step, const Rope& rope, Matrix out) override {
    gpu::rope_rotations(device_, step, rope, out);
  }
  void attention(const Step& step, const Attention& layer, Matrix projected, Operand out) override {
    gpu::attention(device_, step, layer, projected, out);
  }
  void gated_delta(const Step& step, const GatedDelta& layer, Matrix projected, Operand out) override {
    gpu::gated_delta(device_, step, layer, projected, out);
  }
  void sample(Matrix logits, const Sampling& sampling) override { gpu::sample(device_, logits, sampling); }

 private:
  std::string name_;
  Device device_{};
  Buffer counters_ = gpu::allocate(sizeof(int) * kCounters);
  Owned<cudaStream_t> stream_;
  Uploader uploader_{nullptr};
};

}  // namespace
}  // namespace isobit::gpu

namespace isobit {

std::optional<std::string> gpu_obstacle() {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, 0); status != cudaSuccess) {
    return fmt::format("no usable NVIDIA GPU ({})", cudaGetErrorString(status));
  }
  if (properties.major < 8) return fmt::format("{} is too old; isobit needs Ampere or later", properties.name);
  if (gpu::compiled_architecture() == 0) {
    return fmt::format("this build has no kernels for {}; run `make clean all` on this machine", properties.name);
  }
  return std::nullopt;
}

std::unique_ptr<Backend> make_gpu_backend(Dtype dtype, GpuKernels kernels) {
  if (const auto obstacle = gpu_obstacle()) throw Error(*obstacle);
  return std::make_unique<gpu::GpuBackend>(dtype, kernels);
}

}  // namespace isobit
