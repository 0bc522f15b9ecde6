// The grammars that were used last, within a bound on their memory. Failures are kept too, since some take a second.
#pragma once

#include <cstddef>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace isobit {

struct Grammar;

class GrammarCache {
 public:
  using Value = std::shared_ptr<const Grammar>;

  explicit GrammarCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  // Thread-safe. Callers with the same key share one call of `make`, and no others wait for it.
  Value get(std::string key, const std::function<Value()>& make);

 private:
  struct Entry {
    std::string key;
    std::shared_future<Value> value;
    size_t bytes = 0;  // 0 while it is being made
  };
  using Entries = std::list<Entry>;

  void settle(Entries::iterator entry, size_t bytes);

  size_t max_bytes_;
  std::mutex mutex_;
  Entries entries_;  // the least recently used first
  std::unordered_map<std::string_view, Entries::iterator> by_key_;
  size_t bytes_ = 0;
};

}  // namespace isobit
