#include <ranges>

#include "base/error.h"
#include "scheduler/cache.h"

namespace isobit {

void Cache::audit(std::span<Sequence* const> running) const {
  std::array<std::vector<int>, kStoreCount> holders;
  for (const Store store : {kPages, kWindowPages, kSlots}) holders[store].resize(pools_[store].touched());
  for (const Sequence* sequence : running) {
    for (const int32_t page : sequence->pages) ++holders[kPages].at(page);
    for (const int32_t page : sequence->window_pages | std::views::drop(sequence->first_window_page)) {
      ++holders[kWindowPages].at(page);
    }
    ++holders[kSlots].at(sequence->slot);
  }

  const auto is_in_tree = [&](int32_t page) { return pools_[kPages].owner(page) == page; };
  for (const Store store : {kPages, kWindowPages, kSlots}) {
    const Pool& pool = pools_[store];
    require(pool.is_consistent(), "pool {} has lost a unit, or lists one twice", int{store});
    for (int32_t unit = 0; unit < pool.touched(); ++unit) {
      require(pool.holders(unit) == holders[store][unit], "unit {} of pool {} counts {} holders, but has {}", unit,
              int{store}, pool.holders(unit), holders[store][unit]);
      const int32_t page = pool.owner(unit);
      if (page == kNoUnit) continue;
      require(is_in_tree(page) && tree_.kept(page, store) == unit, "page {} does not know of unit {} of pool {}", page,
              unit, int{store});
      const int32_t parent = tree_.parent(page);
      require(parent == PrefixTree::kRoot || is_in_tree(parent), "page {} has outlived its parent", page);
    }
  }
}

}  // namespace isobit
