// Which tokens may come next if the output is to meet a Constraint. xgrammar does the matching; no header shows it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/constraint.h"

namespace isobit {

class Tokenizer;
struct Grammar;  // immutable, so requests share one

class GrammarCompiler {
 public:
  // `vocab_size` is the model's. The tokenizer must outlive this, and is not read before the first `compile`.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, size_t cache_bytes = 256 << 20);
  ~GrammarCompiler();

  // Thread-safe. It may take a second, so keep it off the engine's thread. A bad or huge constraint is an Error.
  std::shared_ptr<const Grammar> compile(const Constraint& constraint) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Follows one output. Different matchers may run on different threads.
class GrammarMatcher {
 public:
  // `stop_tokens` must outlive this. They are allowed only where the output is complete.
  GrammarMatcher(const std::shared_ptr<const Grammar>& grammar, std::span<const int32_t> stop_tokens);
  GrammarMatcher(GrammarMatcher&&) noexcept;
  GrammarMatcher& operator=(GrammarMatcher&&) noexcept;
  ~GrammarMatcher();

  // Writes a bit for each token of the vocabulary, set if it may come next: bit id % 32 of word id / 32. Unless
  // `may_stop`, stop tokens are allowed only if nothing else is. An Error concerns this output alone.
  void fill_mask(std::span<uint32_t> mask, bool may_stop = true);

  // Returns whether the output has ended: at a stop token, or, if there are none, once nothing can follow. A token
  // that was not allowed is an Error.
  bool accept(int32_t token);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace isobit
