#include "text/grammar/cache.h"

#include "text/grammar/compiled.h"

namespace isobit {

GrammarCache::Value GrammarCache::get(std::string key, const std::function<Value()>& make) {
  constexpr size_t kEntryBytes = 4096;
  size_t bytes = kEntryBytes + key.size();
  std::packaged_task task([&] {
    Value grammar = make();
    bytes += grammar->bytes;
    return grammar;
  });

  std::unique_lock lock(mutex_);
  const auto found = by_key_.find(key);
  const bool is_new = found == by_key_.end();
  const auto entry = is_new ? entries_.insert(entries_.end(), {std::move(key), task.get_future()}) : found->second;
  by_key_.emplace(entry->key, entry);
  entries_.splice(entries_.end(), entries_, entry);
  const std::shared_future<Value> value = entry->value;
  lock.unlock();

  if (is_new) {
    task();
    settle(entry, bytes);
  }
  return value.get();
}

void GrammarCache::settle(Entries::iterator entry, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  entry->bytes = bytes;
  bytes_ += bytes;
  for (auto next = entries_.begin(); bytes_ > max_bytes_;) {
    const auto oldest = next++;
    if (oldest->bytes == 0) continue;
    bytes_ -= oldest->bytes;
    by_key_.erase(oldest->key);
    entries_.erase(oldest);
  }
}

}  // namespace isobit
