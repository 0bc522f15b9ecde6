#pragma once

#include "ops/backend.h"

namespace isobit {

// Memory and ordering for a back end whose ops run on the host before they return. Memory becomes resident only as
// it is touched.
class HostBackend : public Backend {
 public:
  MemoryInfo memory() const override;
  Buffer allocate(size_t bytes) override;
  Buffer allocate_staging(size_t bytes) override { return allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override;
  bool is_asynchronous() const override { return false; }
  std::function<void()> fence() override {
    return [] {};
  }
  std::function<void()> capture(std::function<void()> ops) override { return ops; }
};

}  // namespace isobit
