#include "text/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/limits.h"

namespace isobit::jinja {
namespace {

using Kind = Statement::Kind;

class Parser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Reads statements up to the name of one of the tags `ends`, or with none to the end of the template.
  Block block(std::initializer_list<std::string_view> ends) {
    const Nesting nesting(depth_);
    check_depth();
    Block statements;
    while (peek().kind != Token::Kind::kEnd) {
      const Token& token = expect(peek().kind, "");
      if (token.kind == Token::Kind::kText) {
        statements.push_back({Kind::kOutput, {{Expression::Kind::kLiteral, token.line, token.text}}});
      } else if (token.kind == Token::Kind::kOutputBegin) {
        statements.push_back({Kind::kOutput, {tuple(&Parser::expression)}});
        expect(Token::Kind::kOutputEnd, "'}}'");
      } else if (std::ranges::any_of(ends, [&](std::string_view end) { return at(end); })) {
        return statements;
      } else {
        statements.push_back(tag());
        end_tag();
      }
    }
    if (ends.size() > 0) fail_expecting(*std::rbegin(ends));
    return statements;
  }

 private:
  void end_tag() { expect(Token::Kind::kTagEnd, "'%}'"); }

  Block body(std::initializer_list<std::string_view> ends) {
    accept(":");
    end_tag();
    return block(ends);
  }

  // The last block of a statement, with its closing tag.
  Block last_body(std::string_view end) {
    Block statements = body({end});
    expect(end);
    return statements;
  }

  // A block that break and continue cannot leave.
  Block closed_body(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Block statements = last_body(end);
    loops_ = loops;
    return statements;
  }

  Statement tag() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro();
    if (accept("with")) return with_statement();
    if (accept("filter")) return {Kind::kCapture, {filters(filter(captured()))}, {closed_body("endfilter")}};
    // transformers marks the assistant's text with this tag, for training.
    if (accept("generation")) return {Kind::kWith, {}, {closed_body("endgeneration")}};
    if (loops_ > 0 && accept("break")) return {Kind::kBreak};
    if (loops_ > 0 && accept("continue")) return {Kind::kContinue};
    fail_at(peek().line, fmt::format("the tag '{:.40}' is out of place, or is not supported", peek().text));
  }

  Statement if_statement() {
    Statement statement{Kind::kIf};
    do {
      statement.expressions.push_back(tuple(&Parser::disjunction));
      statement.blocks.push_back(body({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (accept("else")) statement.blocks.push_back(body({"endif"}));
    expect("endif");
    return statement;
  }

  Statement for_statement() {
    Statement statement{Kind::kFor, {tuple(&Parser::target)}};
    expect("in");
    statement.expressions.push_back(tuple(&Parser::disjunction));
    if (accept("if")) statement.expressions.push_back(expression());
    ++loops_;
    statement.blocks.push_back(body({"else", "endfor"}));
    --loops_;
    statement.blocks.push_back(accept("else") ? body({"endfor"}) : Block());
    expect("endfor");
    return statement;
  }

  Expression captured() const { return node(Expression::Kind::kCaptured); }

  Expression filters(Expression input) {
    while (accept("|")) input = filter(std::move(input));
    return input;
  }

  Statement set_statement() {
    const Expression destination = tuple(&Parser::target);
    if (accept("=")) return {Kind::kSet, {destination, tuple(&Parser::expression)}};
    return {Kind::kCapture, {filters(captured()), destination}, {closed_body("endset")}};
  }

  Statement with_statement() {
    Statement statement{Kind::kWith};
    while (peek().kind != Token::Kind::kTagEnd) {
      if (!statement.expressions.empty()) expect(",");
      statement.expressions.push_back(target());
      expect("=");
      statement.expressions.push_back(expression());
    }
    statement.blocks.push_back(last_body("endwith"));
    return statement;
  }

  Statement macro() {
    Statement statement{Kind::kMacro, {variable()}};
    expect("(");
    while (!at(")")) {
      statement.expressions.push_back(variable());
      const Value missing = Value::undefined(statement.expressions.back().value);
      statement.expressions.push_back(accept("=") ? expression() : node(Expression::Kind::kLiteral, missing));
      if (!accept(",")) break;
    }
    expect(")");
    statement.blocks.push_back(closed_body("endmacro"));
    return statement;
  }

  int loops_ = 0;
};

}  // namespace

Block parse(std::string_view source) { return Parser(tokenize(source)).block({}); }

}  // namespace isobit::jinja
