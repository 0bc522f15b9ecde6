// A parsed template.
#pragma once

#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace isobit::jinja {

struct Expression {
  enum class Kind {
    kLiteral,      // value
    kVariable,     // value is the name
    kCaptured,     // The text of the enclosing set or filter block.
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value...
    kAttribute,    // object; value is the name
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // function, arguments
    kFilter,       // input, arguments; value is the name
    kTest,         // input, arguments; value is the name
    kNot,          // operand
    kSign,         // operand; value is 1 or -1
    kArithmetic,   // operands, with `names` between them, from left to right
    kComparison,   // operands, with `names` between them
    kAnd,          // operands
    kOr,           // operands
    kConditional,  // result, condition, alternative
  };

  Kind kind = Kind::kLiteral;
  int line = 0;
  Value value;
  std::vector<Expression> operands;
  std::vector<std::string> names;  // Of the last arguments, or of the operators.
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind {
    kOutput,   // value
    kIf,       // a condition for each block but that of an else
    kFor,      // target, items, condition; the body and the else
    kSet,      // target, value
    kCapture,  // value, which reads the block's text, and a target unless it is output
    kWith,     // target, value, target, value...; the body
    kMacro,    // name, parameter, default, parameter, default...; the body
    kBreak,
    kContinue,
  };

  Kind kind;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace isobit::jinja
