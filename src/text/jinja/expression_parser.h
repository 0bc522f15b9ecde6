// Reads expressions from a list of tokens by recursive descent, with Jinja's precedence.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace isobit::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

 protected:
  using Rule = Expression (ExpressionParser::*)();

  const Token& peek(size_t ahead = 0) const;
  // Whether a token is this name or symbol.
  bool at(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  const Token& expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void fail_expecting(std::string_view description) const;
  void check_depth() const;

  Expression node(Expression::Kind kind, Value value = {}) const;
  // A node whose first operand is `inner`.
  Expression wrap(Expression::Kind kind, Expression inner, Value value = {}) const;

  // One of `item`, or a tuple of them if there is a comma.
  Expression tuple(Rule item);
  Expression expression();
  Expression disjunction();
  Expression variable();
  Expression target();
  // The name and arguments that follow a bar.
  Expression filter(Expression input);

  int depth_ = 0;

 private:
  Expression chain(Expression::Kind kind, std::initializer_list<std::string_view> operators, Rule operand);
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_operand();
  Expression postfix(Expression object);
  Expression subscript(Expression object);
  Expression test(Expression input);
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closing);
  Expression with_arguments(Expression call);

  std::vector<Token> tokens_;
  size_t next_ = 0;
};

}  // namespace isobit::jinja
