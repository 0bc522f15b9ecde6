#include <exception>
#include <new>

#include "cli/commands.h"
#include "cli/terminal.h"

int main(int argc, char** argv) {
  try {
    if (const auto invocation = isobit::parse_arguments({argv + 1, argv + argc})) {
      std::visit([&](const auto& command) { isobit::run(command, invocation->engine); }, invocation->command);
    }
    return 0;
  } catch (const std::bad_alloc&) {
    isobit::report("error", "out of memory; free some, or lower --max-total-tokens or --max-num-seqs");
  } catch (const std::exception& error) {
    isobit::report("error", error.what());
  }
  return 1;
}
