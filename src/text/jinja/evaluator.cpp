#include "text/jinja/evaluator.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/limits.h"
#include "text/jinja/objects.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace isobit::jinja {
namespace {

constexpr size_t kBytesPerStep = 64;

struct Scope {
  std::shared_ptr<Scope> parent;
  Namespace variables;
};

using ScopePointer = std::shared_ptr<Scope>;

ScopePointer scope_within(ScopePointer parent) { return std::make_shared<Scope>(Scope{std::move(parent)}); }

enum class Flow { kOn, kBreak, kContinue };

class Evaluator {
 public:
  explicit Evaluator(const Dict& variables) : variables_(variables) {}
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;

  // Namespaces can hold each other, in a cycle or a chain too long to free by recursion.
  ~Evaluator() {
    for (const auto& space : namespaces_) space->clear();
  }

  std::string run(const Block& program) {
    try {
      return capture(program, scope_within(nullptr));
    } catch (const Error& error) {
      fail_at(line_, error.what());
    }
  }

 private:
  // Limits.

  void spend(size_t steps) {
    steps_ += steps;
    if (steps_ > kMaxSteps) fail("the template takes more than {} steps", kMaxSteps);
  }

  // Reading or making a string or a list costs by its length.
  Value handled(Value value) {
    spend(value.is_string() ? value.string().size() / kBytesPerStep : value.list() ? value.length() / 4 : 0);
    return value;
  }

  void enter() {
    spend(1);
    if (depth_ > kMaxEvaluationDepth) fail("the template recurses too deeply");
  }

  // Statements.

  std::string capture(const Block& block, const ScopePointer& scope) {
    std::string text;
    execute(block, scope, text);
    return text;
  }

  Flow execute(const Block& block, const ScopePointer& scope, std::string& out) {
    const Nesting nesting(depth_);
    enter();
    for (const Statement& statement : block) {
      if (const Flow flow = execute(statement, scope, out); flow != Flow::kOn) return flow;
    }
    return Flow::kOn;
  }

  Flow execute(const Statement& statement, const ScopePointer& scope, std::string& out) {
    using enum Statement::Kind;
    const auto& [kind, expressions, blocks] = statement;
    switch (kind) {
      case kOutput:
        append_string(handled(evaluate(expressions[0], *scope)), out);
        break;
      case kIf:
        for (size_t i = 0; i < blocks.size(); ++i) {
          const bool taken = i == expressions.size() || evaluate(expressions[i], *scope).truthy();
          if (taken) return execute(blocks[i], scope, out);
        }
        break;
      case kFor:
        return execute_loop(statement, scope, out);
      case kSet:
        assign(expressions[0], evaluate(expressions[1], *scope), *scope);
        break;
      case kCapture:
        captured_ = capture(blocks[0], scope_within(scope));
        if (const Value value = handled(evaluate(expressions[0], *scope)); expressions.size() > 1) {
          assign(expressions[1], value, *scope);
        } else {
          append_string(value, out);
        }
        break;
      case kWith: {
        const ScopePointer inner = scope_within(scope);
        for (size_t i = 0; i < expressions.size(); i += 2) {
          assign(expressions[i], evaluate(expressions[i + 1], *scope), *inner);
        }
        return execute(blocks[0], inner, out);
      }
      case kMacro:
        scope->variables.set(expressions[0].value, define_macro(statement, scope));
        break;
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    return Flow::kOn;
  }

  // Each round has a scope of its own.
  Flow execute_loop(const Statement& statement, const ScopePointer& scope, std::string& out) {
    const auto& expressions = statement.expressions;
    const ScopePointer inner = scope_within(scope);
    const auto begin_round = [&](const Value& item) {
      inner->variables.clear();
      assign(expressions[0], item, *inner);
    };
    Values items = evaluate(expressions[1], *scope).items();
    spend(items.size());
    if (expressions.size() > 2) {
      std::erase_if(items, [&](const Value& item) {
        begin_round(item);
        return !evaluate(expressions[2], *inner).truthy();
      });
    }
    if (items.empty()) return execute(statement.blocks[1], scope_within(scope), out);

    const auto loop = std::make_shared<Loop>(std::move(items));
    while (const Value* item = loop->advance()) {
      begin_round(*item);
      inner->variables.set(loop_name_, {loop});
      if (execute(statement.blocks[0], inner, out) == Flow::kBreak) break;
    }
    return Flow::kOn;
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Expression::Kind::kVariable) return scope.variables.set(target.value, value);
    if (target.kind == Expression::Kind::kAttribute) {
      const Value holder = evaluate(target.operands[0], scope);
      auto* space = dynamic_cast<Namespace*>(holder.object());
      if (!space) holder.fail_expecting("a namespace");
      return space->set(target.value, value);
    }
    const Values items = value.items();
    require(items.size() == target.operands.size(), "cannot unpack {} values into {}", items.size(),
            target.operands.size());
    for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
  }

  // The scope holds the macro, so the macro must not hold the scope.
  Value define_macro(const Statement& macro, const ScopePointer& scope) {
    return make_function({}, [this, &macro, home = std::weak_ptr(scope)](const Value&, const Arguments& arguments) {
      require(!home.expired(), "a macro is called after the block that defines it has ended");
      return call_macro(macro, arguments, scope_within(home.lock()));
    });
  }

  Value call_macro(const Statement& macro, const Arguments& arguments, const ScopePointer& scope) {
    const auto& expressions = macro.expressions;
    size_t used = 0;
    for (size_t i = 0; 2 * i + 1 < expressions.size(); ++i) {
      const Value& name = expressions[2 * i + 1].value;
      const Value* given = i < arguments.positional.size() ? &arguments.positional[i] : arguments.find(name.string());
      used += given != nullptr;
      scope->variables.set(name, given ? *given : evaluate(expressions[2 * i + 2], *scope));
    }
    require(used == arguments.positional.size() + arguments.named.size(), "the macro '{}' takes no such argument",
            expressions[0].value.string());
    return capture(macro.blocks[0], scope);
  }

  // Expressions.

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Nesting nesting(depth_);
    line_ = expression.line;
    enter();
    using enum Expression::Kind;
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case kLiteral:
        return expression.value;
      case kVariable:
        return look_up(expression.value, scope);
      case kCaptured:
        return std::exchange(captured_, {});
      case kAttribute:
        return get_attribute(handled(operand(0)), expression.value);
      case kNot:
        return !operand(0).truthy();
      case kConditional:
        return operand(operand(1).truthy() ? 0 : 2);
      case kArithmetic:
      case kComparison:
      case kAnd:
      case kOr:
        return evaluate_chain(expression, scope);
      default:
        return evaluate_operation(expression, scope);
    }
  }

  Value evaluate_chain(const Expression& chain, const Scope& scope) {
    using enum Expression::Kind;
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.names.size(); ++i) {
      if ((chain.kind == kAnd && !left.truthy()) || (chain.kind == kOr && left.truthy())) return left;
      Value right = evaluate(chain.operands[i + 1], scope);
      if (chain.kind == kComparison) {
        spend(std::min(left.extent().bytes, right.extent().bytes) / kBytesPerStep);
        if (!holds(chain.names[i], left, handled(right))) return false;
      }
      left = chain.kind == kArithmetic ? handled(calculate(chain.names[i], left, right)) : std::move(right);
    }
    return chain.kind == kComparison ? true : left;
  }

  // An expression that needs all of its operands.
  Value evaluate_operation(const Expression& expression, const Scope& scope) {
    using enum Expression::Kind;
    Values values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
    line_ = expression.line;
    switch (expression.kind) {
      case kList:
        return values;
      case kTuple:
        return {std::move(values), ListKind::kTuple};
      case kDict: {
        Entries entries;
        for (size_t i = 0; i < values.size(); i += 2) entries.emplace_back(values[i], values[i + 1]);
        return entries;
      }
      case kItem:
        return get_item(values[0].is_string() ? handled(values[0]) : values[0], values[1]);
      case kSlice:
        return get_slice(handled(values[0]), values[1], values[2], values[3]);
      case kSign:
        if (!values[0].is_number()) values[0].fail_expecting("a number");
        return calculate("*", values[0], expression.value);
      default:
        return call(expression, values);
    }
  }

  Value call(const Expression& expression, const Values& values) {
    const size_t first_named = values.size() - expression.names.size();
    Arguments arguments{Values(values.begin() + 1, values.begin() + first_named)};
    for (size_t i = first_named; i < values.size(); ++i) {
      arguments.named.emplace_back(expression.names[i - first_named], values[i]);
    }
    const Value& subject = values[0];
    if (expression.kind == Expression::Kind::kTest) return apply_test(expression.value.string(), subject, arguments);
    if (expression.kind == Expression::Kind::kFilter) {
      const std::string& name = expression.value.string();
      const bool is_free = name == "length" && subject.list();  // Templates ask this of all messages for each message.
      return handled(apply_filter(name, is_free ? subject : handled(subject), arguments));
    }
    if (!subject.object()) subject.fail_expecting("a function");
    return handled(subject.object()->call(arguments));
  }

  Value look_up(const Value& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope; scope = scope->parent.get()) {
      if (const Value* value = scope->variables.find(name)) return *value;
    }
    if (const Value* value = variables_.find(name)) return *value;
    if (name.string() != "namespace") return find_global(name);
    return make_function({}, [this](const Value&, const Arguments& arguments) { return make_namespace(arguments); });
  }

  Value make_namespace(const Arguments& arguments) {
    const auto space = namespaces_.emplace_back(std::make_shared<Namespace>());
    for (const auto& [name, value] : to_entries(arguments)) {
      spend(1);
      space->set(name, value);
    }
    return {space};
  }

  const Dict& variables_;
  const Value loop_name_ = "loop";
  std::vector<std::shared_ptr<Namespace>> namespaces_;
  Value captured_;
  int64_t steps_ = 0;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

std::string render(const Block& program, const Dict& variables) { return Evaluator(variables).run(program); }

}  // namespace isobit::jinja
