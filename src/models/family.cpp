#include "models/family.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace isobit {

const Family& find_family(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Family* family : {&kLlama, &kQwen2, &kQwen3, &kQwen3Moe, &kQwen35, &kQwen35Moe, &kGemma3}) {
    if (family->name == name) return *family;
    known.push_back(family->name);
  }
  fail("the architecture {:?} is not supported; choose a model whose model_type is one of {}", name,
       fmt::join(known, ", "));
}

}  // namespace isobit
