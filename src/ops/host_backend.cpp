#include "ops/host_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit {
namespace {

// The number after `key` on a line of one of the kernel's files, or 0.
size_t read_counter(const char* path, const std::string& key = "") {
  std::ifstream file(path);
  size_t value = 0;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) break;
  }
  return value;
}

}  // namespace

MemoryInfo HostBackend::memory() const {
  MemoryInfo info{.total = read_counter("/proc/meminfo", "MemTotal:") << 10,
                  .free = read_counter("/proc/meminfo", "MemAvailable:") << 10};
  // A container sees the host's figures above, but is killed at its own limit.
  if (const size_t limit = read_counter("/sys/fs/cgroup/memory.max")) {
    const size_t used = read_counter("/sys/fs/cgroup/memory.stat", "anon ");
    info.total = std::min(info.total, limit);
    info.free = std::min(info.free, limit - std::min(limit, used));
  }
  return info;
}

Buffer HostBackend::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(data != MAP_FAILED, "out of memory: cannot allocate {}; free some or choose a smaller model",
          format_bytes(bytes));
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

void HostBackend::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

}  // namespace isobit
