// A Constraint as one xgrammar grammar for the whole output: the thought, and then the answer or the calls.
#pragma once

#include <xgrammar/grammar.h>

#include <array>
#include <string_view>

#include "base/constraint.h"
#include "text/grammar/supervision.h"

namespace isobit {

// The rules spell these out, so they count as text even where a tokenizer calls them special.
constexpr std::array<std::string_view, 4> kMarkers = {"<think>", "</think>", "<tool_call>", "</tool_call>"};

// A tool's schema is often not its caller's to change, so it is enforced as far as it can be.
inline Unenforceable unenforceable_in(const Constraint& constraint) {
  return constraint.tools.empty() ? Unenforceable::kRefuse : Unenforceable::kIgnore;
}

xgrammar::Grammar rules_of(const Constraint& constraint);

}  // namespace isobit
