// Brings a checkpoint's bytes to the GPU. The driver would copy mapped files on one thread, at a fraction of the bus's
// speed; here several threads fill one pinned buffer while the other is sent.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "backend/gpu/device.h"

namespace isobit::gpu {

class Uploader {
 public:
  // What a caller should cut its pieces to.
  static constexpr size_t kBatchBytes = 32 << 20;

  using Bytes = std::span<const std::byte>;
  // Launches the work that reads the two ranges, given their copies on the device.
  using Consumer = std::function<void(const std::byte* first, const std::byte* second)>;

  explicit Uploader(cudaStream_t stream) : stream_(stream) {}

  // The bytes must last until flush().
  void send(Bytes first, Bytes second, Consumer consumer);
  void flush();

 private:
  struct Range {
    Bytes bytes;
    size_t offset;
  };

  void fill(std::byte* pinned) const;

  cudaStream_t stream_;
  std::vector<Range> ranges_;  // two for each consumer
  std::vector<Consumer> consumers_;
  size_t used_ = 0;
  size_t capacity_ = 0;
  std::array<Buffer, 2> pinned_;  // the first is the next to fill
  Buffer on_device_;
};

}  // namespace isobit::gpu
