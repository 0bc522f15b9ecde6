#include "server/page/page.h"

namespace isobit {

std::span<const PageFile> page_files() {
  static constexpr PageFile kFiles[] = {
#include "page_files.inc"
  };
  return kFiles;
}

}  // namespace isobit
