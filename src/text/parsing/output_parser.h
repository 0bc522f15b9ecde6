// Splits a model's reply into reasoning, text and tool calls as it comes. It decides byte by byte, so the result never
// depends on how the reply is cut, and it never fails: what is not a call is text.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/constraint.h"
#include "text/parsing/call_reader.h"

namespace isobit {

constexpr std::string_view kThoughtStart = "<think>";
constexpr std::string_view kThoughtEnd = "</think>";

// What a reply may hold.
struct OutputFormat {
  Constraint::Thinking thinking = Constraint::Thinking::kNone;
  Constraint::CallFormat call_format = Constraint::CallFormat::kJson;
  std::vector<Constraint::Tool> tools;  // if empty, calls are not looked for
  bool parallel_calls = true;           // if not, calls after the first are dropped
  bool calls_after_text = true;         // false where the text has a form of its own, in which a tag is only text
};

// Continues the piece before it, unless it is of another kind or has a name.
struct Piece {
  enum class Kind : uint8_t { kReasoning, kText, kCall };

  Kind kind;
  std::string text;  // of a call, its arguments in JSON
  std::string name;  // the tool's, in a call's first piece

  bool continues(const Piece& earlier) const { return kind == earlier.kind && name.empty(); }
  bool operator==(const Piece&) const = default;
};

class OutputParser {
 public:
  enum class Ending : uint8_t { kNotYet, kStopped, kCutOff };

  // The format must outlive the parser.
  explicit OutputParser(const OutputFormat& format);

  // What is now certain. If `text` is valid UTF-8, so is each piece.
  std::vector<Piece> feed(std::string_view text, Ending ending);

  int calls() const { return calls_; }

 private:
  enum class Section : uint8_t { kUndecided, kThought, kAnswer };

  // The first stage finds the thought's bounds.
  void find_section(char byte);
  void begin_untagged();
  void pass_tag_on();
  void end_thought();

  // The second finds calls, in either section.
  void scan(char byte);
  bool extend_marker(char byte);
  void read_call(char byte);
  void keep_draft(const CallReader& call);
  bool looks_for_calls() const;

  void finish(Ending ending);
  void show_held();
  void retract_drafts();
  void open_call(const std::string& name);
  void emit(Piece::Kind kind, std::string_view text);

  const OutputFormat* format_;
  Section section_;
  std::string tag_;     // may become the thought's start or end
  std::string marker_;  // may become a call's start or end
  std::string held_;    // white space, and the text of what may yet be a call
  std::unique_ptr<CallReader> reader_;
  // Whole calls inside the thought. They count if nothing follows them; otherwise the model was only musing.
  std::vector<Piece> drafts_;
  std::string drafts_text_;  // once the thought has ended
  std::vector<Piece> pieces_;
  int calls_ = 0;
  bool drops_newlines_ = false;
  bool call_is_open_ = false;
  bool after_call_ = false;
  bool has_text_ = false;
};

}  // namespace isobit
