// The CPU back end: Highway kernels for the best instruction set that the machine has.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace isobit {

// With 0 threads, there is one per physical core that this process may use.
std::unique_ptr<Backend> make_cpu_backend(Dtype dtype, int threads);

// The instruction sets that both this build and this machine have, best first.
std::vector<std::string> cpu_instruction_sets();

// On one of cpu_instruction_sets(). Back ends on different sets can exist side by side.
std::unique_ptr<Backend> make_cpu_backend(Dtype dtype, int threads, std::string_view instruction_set);

}  // namespace isobit
