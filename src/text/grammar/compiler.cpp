#include <pthread.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <optional>

#include "text/grammar/cache.h"
#include "text/grammar/compiled.h"
#include "text/grammar/grammar.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema.h"
#include "text/grammar/supervision.h"
#include "text/tokenizer.h"

namespace isobit {
namespace {

using namespace std::chrono_literals;
using Kind = Constraint::Kind;

constexpr CpuTime kTimePerStage = 1s;
constexpr int64_t kRuleCacheBytes = 64 << 20;
// A lazy grammar grows as it is used, so the cache charges it this much more.
constexpr size_t kLazyGrowthBytes = 16 << 20;

constexpr size_t kMaxGrammarBytes = 128 << 10;
constexpr size_t kMaxBytes = 1 << 20;
// xgrammar's parsers may recurse once for each byte that they read. Only the pages that they touch cost memory.
constexpr size_t kStackBytes = 1024 * kMaxBytes;

GrammarCache::Value on_deep_stack(std::packaged_task<GrammarCache::Value()> task) {
  const auto run = [](void* argument) -> void* {
    (*static_cast<decltype(task)*>(argument))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread{};
  const int status = pthread_create(&thread, &attributes, run, &task);
  pthread_attr_destroy(&attributes);
  require(status == 0, "cannot start a thread to compile the grammar; the server is short of threads or memory");
  pthread_join(thread, nullptr);
  return task.get_future().get();
}

std::string_view name_of(Kind kind) {
  switch (kind) {
    case Kind::kRegex:
      return "the regex";
    case Kind::kGrammar:
      return "the grammar";
    case Kind::kChoice:
      return "the list of choices";
    case Kind::kToolCalls:
      return "the list of tools";
    default:
      return "the JSON schema";
  }
}

std::string key_of(const Constraint& constraint) {
  std::string key = {static_cast<char>(constraint.kind), static_cast<char>(constraint.call_format),
                     static_cast<char>(constraint.parallel_calls), static_cast<char>(constraint.thinking)};
  const auto add = [&](char role, const std::string& text) { key += role + std::to_string(text.size()) + ':' + text; };
  add('t', constraint.text);
  for (const std::string& choice : constraint.choices) add('c', choice);
  for (const Constraint::Tool& tool : constraint.tools) {
    add('n', tool.name);
    add('p', tool.parameters);
  }
  return key;
}

// xgrammar never allows a token with no text. It is told of no stop tokens, since those vary with the request.
xgrammar::TokenizerInfo vocabulary_of(const Tokenizer& tokenizer, int vocab_size) {
  std::vector<std::string> texts(vocab_size);
  for (int id = 0; id < std::min(vocab_size, tokenizer.size()); ++id) {
    const std::string_view bytes = tokenizer.token_bytes(id);
    if (!tokenizer.is_special(id) || std::ranges::count(kMarkers, bytes) > 0) texts[id] = bytes;
  }
  return {texts, xgrammar::VocabType::RAW, vocab_size, std::vector<int32_t>()};
}

xgrammar::Grammar checked_rules_of(const Constraint& constraint) {
  try {
    const Supervision supervision(kTimePerStage, unenforceable_in(constraint));
    xgrammar::Grammar rules = rules_of(constraint);
    supervision.check_warnings();
    return rules;
  } catch (const OutOfTime&) {
    throw;
  } catch (const std::exception& error) {
    fail("{} cannot be used: {:.500}", name_of(constraint.kind), error.what());
  }
}

// The eager compiler works out the allowed tokens for every state at once, so that the engine's thread need not. A
// grammar with too many states for that goes to the lazy one, which does so for each state as it is first reached.
class Compilers {
 public:
  explicit Compilers(const xgrammar::TokenizerInfo& vocabulary)
      : eager_(make(vocabulary, /*lazy=*/false)),
        lazy_(make(vocabulary, /*lazy=*/true)),
        mask_words_((vocabulary.GetVocabSize() + 31) / 32) {}

  std::shared_ptr<const Grammar> compile(const xgrammar::Grammar& rules) {
    std::shared_ptr<const Grammar> grammar;
    try {
      grammar = compile_with(eager_, rules, 0);
    } catch (const OutOfTime&) {
      grammar = compile_with(lazy_, rules, kLazyGrowthBytes);
    }
    // Many faults show in the first mask, and are better refused now.
    std::vector<uint32_t> mask(mask_words_);
    const int32_t any_stop_token = 0;
    GrammarMatcher(grammar, {&any_stop_token, 1}).fill_mask(mask);
    return grammar;
  }

 private:
  static xgrammar::GrammarCompiler make(const xgrammar::TokenizerInfo& vocabulary, bool lazy) {
    // It gives a third of the bound to rules.
    return {vocabulary, /*max_threads=*/1, /*cache_enabled=*/true, 3 * kRuleCacheBytes, lazy};
  }

  std::shared_ptr<const Grammar> compile_with(xgrammar::GrammarCompiler& compiler, const xgrammar::Grammar& rules,
                                              size_t growth) const {
    const Supervision supervision(kTimePerStage);
    const xgrammar::CompiledGrammar compiled = compiler.CompileGrammar(rules);
    return std::make_shared<Grammar>(Grammar{compiled, mask_words_, compiled.MemorySizeBytes() + growth});
  }

  xgrammar::GrammarCompiler eager_;
  xgrammar::GrammarCompiler lazy_;
  int mask_words_;
};

}  // namespace

struct GrammarCompiler::Parts {
  const Tokenizer& tokenizer;
  int vocab_size;
  GrammarCache cache;
  std::once_flag first_use;
  std::optional<Compilers> compilers;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, size_t cache_bytes)
    : parts_(new Parts{tokenizer, vocab_size, GrammarCache(cache_bytes)}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const Constraint& constraint) const {
  const auto limit = [&](size_t bytes, size_t most) {
    require(bytes <= most, "{} is larger than {} KiB; shorten it", name_of(constraint.kind), most >> 10);
  };
  if (constraint.kind == Kind::kRegex) limit(constraint.text.size(), kMaxRegexBytes);
  if (constraint.kind == Kind::kGrammar) limit(constraint.text.size(), kMaxGrammarBytes);
  std::string key = key_of(constraint);
  limit(key.size(), kMaxBytes);
  const auto make = [&] {
    const xgrammar::Grammar rules = checked_rules_of(constraint);
    std::call_once(parts_->first_use,
                   [&] { parts_->compilers.emplace(vocabulary_of(parts_->tokenizer, parts_->vocab_size)); });
    return parts_->compilers->compile(rules);
  };
  return parts_->cache.get(std::move(key), [&] { return on_deep_stack(std::packaged_task(make)); });
}

}  // namespace isobit
