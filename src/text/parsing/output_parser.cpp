#include "text/parsing/output_parser.h"

#include <algorithm>
#include <utility>

namespace isobit {

using Kind = Piece::Kind;

OutputParser::OutputParser(const OutputFormat& format)
    : format_(&format),
      section_(format.thinking == Constraint::Thinking::kNone ? Section::kAnswer : Section::kUndecided) {}

std::vector<Piece> OutputParser::feed(std::string_view text, Ending ending) {
  for (const char byte : text) find_section(byte);
  if (ending != Ending::kNotYet) finish(ending);
  return std::exchange(pieces_, {});
}

void OutputParser::find_section(char byte) {
  if (section_ == Section::kAnswer) return scan(byte);
  if (section_ == Section::kThought) {
    if (byte == '<') pass_tag_on();
    tag_ += byte;
    if (tag_ == kThoughtEnd) return end_thought();
    if (!kThoughtEnd.starts_with(tag_)) pass_tag_on();
    return;
  }
  (tag_.empty() && is_blank(byte) ? held_ : tag_) += byte;
  if (tag_ == kThoughtStart) {
    held_.clear();
    tag_.clear();
    section_ = Section::kThought;
    drops_newlines_ = true;
  } else if (!kThoughtStart.starts_with(tag_)) {
    begin_untagged();
  }
}

void OutputParser::begin_untagged() {
  drops_newlines_ = format_->thinking == Constraint::Thinking::kOpen;
  section_ = drops_newlines_ ? Section::kThought : Section::kAnswer;
  for (const char byte : std::exchange(held_, {}) + std::exchange(tag_, {})) find_section(byte);
}

void OutputParser::pass_tag_on() {
  for (const char byte : tag_) scan(byte);
  tag_.clear();
}

void OutputParser::end_thought() {
  if (reader_ || !marker_.empty()) show_held();
  if (!drafts_.empty()) drafts_text_ = held_.substr(0, held_.find_last_not_of(kBlanks) + 1);
  reader_.reset();
  tag_.clear();
  held_.clear();
  section_ = Section::kAnswer;
  drops_newlines_ = true;
  after_call_ = false;
}

void OutputParser::scan(char byte) {
  if (drops_newlines_ && byte == '\n') return;
  drops_newlines_ = false;
  if (reader_) return read_call(byte);
  if (!marker_.empty()) {
    if (extend_marker(byte)) return;
    show_held();
  }
  const bool wary = looks_for_calls();
  if (wary && extend_marker(byte)) return;
  held_ += byte;
  // White space belongs to the tag that follows it, if one does.
  if (!is_blank(byte) || !(wary || section_ == Section::kThought)) show_held();
}

bool OutputParser::extend_marker(char byte) {
  const auto fits = [&](std::string_view tag) { return tag.starts_with(marker_) && tag[marker_.size()] == byte; };
  if (!fits(kCallStart) && !(after_call_ && fits(kCallEnd))) return false;
  marker_ += byte;
  if (marker_ == kCallStart) {
    const bool is_xml = format_->call_format == Constraint::CallFormat::kXml;
    reader_ = is_xml ? make_xml_call_reader(format_->tools) : make_json_call_reader();
    call_is_open_ = false;
    held_ += std::exchange(marker_, {});
  } else if (marker_ == kCallEnd) {
    held_ += std::exchange(marker_, {});
    if (section_ == Section::kAnswer) held_.clear();
  }
  return true;
}

void OutputParser::read_call(char byte) {
  const CallReader::Step step = reader_->feed(byte);
  if (step != CallReader::Step::kRefused && !call_is_open_) held_ += byte;
  if (section_ == Section::kAnswer && !reader_->name.empty()) {
    if (!std::exchange(call_is_open_, true)) {
      held_.clear();
      retract_drafts();
      open_call(reader_->name);
    }
    emit(Kind::kCall, reader_->arguments);
    reader_->arguments.clear();
  }
  if (step == CallReader::Step::kReading) return;

  const std::unique_ptr<CallReader> call = std::move(reader_);
  after_call_ = true;
  if (section_ == Section::kThought && step == CallReader::Step::kEnded) {
    keep_draft(*call);
  } else if (!call_is_open_) {
    show_held();
  }
  if (step == CallReader::Step::kRefused) scan(byte);
}

void OutputParser::keep_draft(const CallReader& call) {
  const bool is_declared = std::ranges::count(format_->tools, call.name, &Constraint::Tool::name) > 0;
  if (!is_declared || !is_json_object(call.arguments)) return show_held();
  drafts_.push_back({Kind::kCall, call.arguments, call.name});
}

bool OutputParser::looks_for_calls() const {
  return !format_->tools.empty() && (format_->calls_after_text || !has_text_);
}

void OutputParser::finish(Ending ending) {
  if (section_ == Section::kUndecided) begin_untagged();
  if (section_ == Section::kThought) {
    pass_tag_on();
    end_thought();
  }
  const bool is_unfinished = reader_ ? !call_is_open_ : !marker_.empty() && !after_call_;
  if (is_unfinished || (!after_call_ && drafts_.empty())) show_held();
  if (ending == Ending::kCutOff) retract_drafts();
  for (const Piece& draft : drafts_) {
    open_call(draft.name);
    emit(Kind::kCall, draft.text);
  }
}

void OutputParser::show_held() {
  held_ += marker_;
  if (held_.empty()) return;
  retract_drafts();
  has_text_ |= section_ == Section::kAnswer;
  emit(section_ == Section::kThought ? Kind::kReasoning : Kind::kText, held_);
  held_.clear();
  marker_.clear();
  after_call_ = false;
}

void OutputParser::retract_drafts() {
  emit(Kind::kReasoning, drafts_text_);
  drafts_text_.clear();
  drafts_.clear();
}

void OutputParser::open_call(const std::string& name) {
  if (++calls_ == 1 || format_->parallel_calls) pieces_.push_back({Kind::kCall, "", name});
}

void OutputParser::emit(Kind kind, std::string_view text) {
  if (text.empty() || (kind == Kind::kCall && calls_ > 1 && !format_->parallel_calls)) return;
  if (pieces_.empty() || pieces_.back().kind != kind) pieces_.push_back({kind});
  pieces_.back().text += text;
}

}  // namespace isobit
