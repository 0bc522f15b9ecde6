#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/jinja/limits.h"

namespace isobit::jinja {
namespace {

using Kind = Expression::Kind;

int height(const Expression& expression) {
  return expression.operands.empty() ? 1 : 1 + height(expression.operands.front());
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }

bool ExpressionParser::at(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!at(text)) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) fail_expecting(description);
  return tokens_[next_++];
}

void ExpressionParser::fail_expecting(std::string_view description) const {
  const Token& token = peek();
  const std::string found = token.kind == Token::Kind::kEnd ? token.text : fmt::format("'{:.40}'", token.text);
  fail_at(token.line, fmt::format("expected {}, not {}", description, found));
}

void ExpressionParser::check_depth() const {
  if (depth_ > kMaxSyntaxDepth) fail_at(peek().line, "the template is nested too deeply");
}

Expression ExpressionParser::node(Kind kind, Value value) const { return {kind, peek().line, std::move(value)}; }

// Loops deepen the tree without recursing, so their depth is checked here.
Expression ExpressionParser::wrap(Kind kind, Expression inner, Value value) const {
  if (height(inner) >= kMaxChainLength) fail_at(inner.line, "the template is nested too deeply");
  Expression outer{kind, inner.line, std::move(value)};
  outer.operands.push_back(std::move(inner));
  return outer;
}

Expression ExpressionParser::tuple(Rule item) {
  Expression first = (this->*item)();
  if (!at(",")) return first;
  Expression all = wrap(Kind::kTuple, std::move(first));
  while (accept(",") && !at(")") && peek().kind != Token::Kind::kTagEnd && peek().kind != Token::Kind::kOutputEnd) {
    all.operands.push_back((this->*item)());
  }
  return all;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(depth_);
  Expression result = disjunction();
  while (accept("if")) {
    result = wrap(Kind::kConditional, std::move(result));
    result.operands.push_back(disjunction());
    result.operands.push_back(accept("else") ? expression() : node(Kind::kLiteral));
  }
  return result;
}

Expression ExpressionParser::chain(Kind kind, std::initializer_list<std::string_view> operators, Rule operand) {
  const auto accept_operator = [&]() -> std::string_view {
    for (const std::string_view name : operators) {
      const bool is_not_in = name == "not in" && at("not") && at("in", 1);
      if (is_not_in ? accept("not") && accept("in") : accept(name)) return name;
    }
    return {};
  };
  Expression result = (this->*operand)();
  std::string_view name = accept_operator();
  if (!name.empty()) result = wrap(kind, std::move(result));
  for (; !name.empty(); name = accept_operator()) {
    result.names.emplace_back(name);
    result.operands.push_back((this->*operand)());
  }
  return result;
}

Expression ExpressionParser::disjunction() { return chain(Kind::kOr, {"or"}, &ExpressionParser::conjunction); }
Expression ExpressionParser::conjunction() { return chain(Kind::kAnd, {"and"}, &ExpressionParser::negation); }

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(depth_);
  check_depth();
  return wrap(Kind::kNot, negation());
}

Expression ExpressionParser::comparison() {
  return chain(Kind::kComparison, {"==", "!=", "<", "<=", ">", ">=", "in", "not in"}, &ExpressionParser::sum);
}

Expression ExpressionParser::sum() { return chain(Kind::kArithmetic, {"+", "-"}, &ExpressionParser::concatenation); }
Expression ExpressionParser::concatenation() { return chain(Kind::kArithmetic, {"~"}, &ExpressionParser::product); }

Expression ExpressionParser::product() {
  return chain(Kind::kArithmetic, {"*", "/", "//", "%"}, &ExpressionParser::power);
}

Expression ExpressionParser::power() { return chain(Kind::kArithmetic, {"**"}, &ExpressionParser::filtered); }

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (true) {
    if (accept("|")) {
      result = filter(std::move(result));
    } else if (accept("is")) {
      result = accept("not") ? wrap(Kind::kNot, test(std::move(result))) : test(std::move(result));
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::signed_operand() {
  const Nesting nesting(depth_);
  check_depth();
  const int sign = accept("-") ? -1 : accept("+") ? 1 : 0;
  return sign == 0 ? postfix(primary()) : wrap(Kind::kSign, signed_operand(), sign);
}

Expression ExpressionParser::postfix(Expression object) {
  while (true) {
    if (accept("[")) {
      object = subscript(std::move(object));
    } else if (at("(")) {
      object = with_arguments(wrap(Kind::kCall, std::move(object)));
    } else if (!accept(".")) {
      return object;
    } else if (peek().kind == Token::Kind::kInteger) {
      object = wrap(Kind::kItem, std::move(object));
      object.operands.push_back(number());
    } else {
      object = wrap(Kind::kAttribute, std::move(object), variable().value);
    }
  }
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return at(":") || at("]") ? node(Kind::kLiteral, nullptr) : expression(); };
  Expression result = wrap(Kind::kItem, std::move(object));
  result.operands.push_back(at(":") ? bound() : expression());
  if (accept(":")) {
    result.kind = Kind::kSlice;
    result.operands.push_back(bound());
    accept(":");
    result.operands.push_back(bound());
  }
  expect("]");
  return result;
}

Expression ExpressionParser::filter(Expression input) {
  return with_arguments(wrap(Kind::kFilter, std::move(input), variable().value));
}

// A test's one argument needs no parentheses.
Expression ExpressionParser::test(Expression input) {
  Expression result = wrap(Kind::kTest, std::move(input), variable().value);
  if (at("(")) return with_arguments(std::move(result));
  const Token::Kind next = peek().kind;
  const bool is_literal = next == Token::Kind::kString || next == Token::Kind::kInteger || next == Token::Kind::kFloat;
  const bool is_name = next == Token::Kind::kName && !at("else") && !at("or") && !at("and");
  if (is_literal || is_name || at("[") || at("{")) result.operands.push_back(postfix(primary()));
  return result;
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!accept("(")) return call;
  while (!at(")")) {
    if (at("=", 1) || !call.names.empty()) {
      call.names.push_back(variable().value.string());
      expect("=");
    }
    call.operands.push_back(expression());
    if (!accept(",")) break;
  }
  expect(")");
  return call;
}

Expression ExpressionParser::variable() {
  const Token& name = expect(Token::Kind::kName, "a name");
  return {Kind::kVariable, name.line, name.text};
}

Expression ExpressionParser::target() {
  const Nesting nesting(depth_);
  check_depth();
  if (accept("(")) {
    Expression inner = tuple(&ExpressionParser::target);
    expect(")");
    return inner;
  }
  Expression name = variable();
  if (!accept(".")) return name;
  return wrap(Kind::kAttribute, std::move(name), variable().value);
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return node(Kind::kLiteral, true);
  if (accept("false") || accept("False")) return node(Kind::kLiteral, false);
  if (accept("none") || accept("None")) return node(Kind::kLiteral, nullptr);
  if (accept("[")) return collection(Kind::kList, "]");
  if (accept("{")) return collection(Kind::kDict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? node(Kind::kTuple) : tuple(&ExpressionParser::expression);
    expect(")");
    return inner;
  }
  if (peek().kind == Token::Kind::kName) return variable();
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kFloat) return number();
  std::string text = expect(Token::Kind::kString, "an expression").text;
  while (peek().kind == Token::Kind::kString) text += tokens_[next_++].text;
  return node(Kind::kLiteral, std::move(text));
}

Expression ExpressionParser::number() {
  const Token& token = tokens_[next_++];
  const auto parse = [&](auto value) {
    if (std::from_chars(token.text.data(), token.text.data() + token.text.size(), value).ec != std::errc()) {
      fail_at(token.line, "a number does not fit in 64 bits");
    }
    return node(Kind::kLiteral, value);
  };
  return token.kind == Token::Kind::kFloat ? parse(0.0) : parse(int64_t{0});
}

Expression ExpressionParser::collection(Kind kind, std::string_view closing) {
  Expression result = node(kind);
  while (!at(closing)) {
    result.operands.push_back(expression());
    if (kind == Kind::kDict) {
      expect(":");
      result.operands.push_back(expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return result;
}

}  // namespace isobit::jinja
