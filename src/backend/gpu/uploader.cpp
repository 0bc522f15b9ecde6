#include "backend/gpu/uploader.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <future>

#include "base/sizes.h"

namespace isobit::gpu {

void Uploader::send(Bytes first, Bytes second, Consumer consumer) {
  if (used_ + first.size() + second.size() > kBatchBytes) flush();
  for (const Bytes bytes : {first, second}) {
    ranges_.push_back({bytes, used_});
    used_ += round_up(bytes.size(), kAlignment);
  }
  consumers_.push_back(std::move(consumer));
}

void Uploader::fill(std::byte* pinned) const {
  constexpr size_t kShareBytes = kBatchBytes / 12;
  const auto copy_share = [&](size_t start) {
    for (const Range& range : ranges_) {
      const size_t from = std::max(start, range.offset);
      const size_t to = std::min(start + kShareBytes, range.offset + range.bytes.size());
      if (from < to) std::memcpy(pinned + from, &range.bytes[from - range.offset], to - from);
    }
  };
  std::vector<std::future<void>> others;
  for (size_t start = kShareBytes; start < used_; start += kShareBytes) {
    others.push_back(std::async(std::launch::async, copy_share, start));
  }
  copy_share(0);
}

void Uploader::flush() {
  if (consumers_.empty()) return;
  if (used_ > capacity_) {
    check(cudaStreamSynchronize(stream_), "pack weights");
    capacity_ = std::bit_ceil(used_);
    pinned_ = {allocate_pinned(capacity_), allocate_pinned(capacity_)};
    on_device_ = allocate(capacity_);
  }
  fill(pinned_[0].get());
  // The other buffer is free from here on.
  check(cudaStreamSynchronize(stream_), "pack weights");
  std::byte* copy = on_device_.get();
  check(cudaMemcpyAsync(copy, pinned_[0].get(), used_, cudaMemcpyHostToDevice, stream_), "receive weights");
  for (size_t i = 0; i < consumers_.size(); ++i)
    consumers_[i](copy + ranges_[2 * i].offset, copy + ranges_[2 * i + 1].offset);
  std::swap(pinned_[0], pinned_[1]);
  ranges_.clear();
  consumers_.clear();
  used_ = 0;
}

}  // namespace isobit::gpu
