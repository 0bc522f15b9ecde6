// What the compiler hands to matchers.
#pragma once

#include <xgrammar/compiler.h>

#include <cstddef>

namespace isobit {

struct Grammar {
  xgrammar::CompiledGrammar compiled;
  int mask_words;
  size_t bytes;
};

}  // namespace isobit
