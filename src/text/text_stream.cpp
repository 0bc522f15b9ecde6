#include "text/text_stream.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace isobit {

TextStream::Stop::Stop(std::string text) : text_(std::move(text)), borders_(text_.size() + 1) {
  for (size_t i = 1; i < text_.size(); ++i) borders_[i + 1] = advance(borders_[i], text_[i]);
}

size_t TextStream::Stop::advance(size_t matched, char byte) const {
  while (matched > 0 && text_[matched] != byte) matched = borders_[matched];
  return text_[matched] == byte ? matched + 1 : 0;
}

bool TextStream::Stop::feed(char byte) {
  matched_ = advance(matched_, byte);
  if (matched_ < text_.size()) return false;
  matched_ = borders_[matched_];
  return true;
}

TextStream::TextStream(const Tokenizer& tokenizer, Options options)
    : tokenizer_(&tokenizer), include_stop_(options.include_stop), skip_special_tokens_(options.skip_special_tokens) {
  for (std::string& stop : options.stop) {
    require_utf8(stop, "a stop string");
    if (!stop.empty()) stops_.emplace_back(std::move(stop));
  }
}

// Of the stop strings that end at this byte, the longest, so that none shows in part.
const TextStream::Stop* TextStream::feed(char byte) {
  const Stop* longest = nullptr;
  for (Stop& stop : stops_) {
    if (stop.feed(byte) && (!longest || stop.text().size() > longest->text().size())) longest = &stop;
  }
  return longest;
}

std::string TextStream::release(size_t length) {
  std::string text = held_.substr(0, length);
  held_.erase(0, length);
  return text;
}

std::string TextStream::push(int32_t id, bool may_stop) {
  if (stopped_at_ || (skip_special_tokens_ && tokenizer_->is_special(id))) return {};
  partial_character_ += tokenizer_->token_bytes(id);
  const size_t already_fed = held_.size();
  partial_character_.erase(0, append_whole_characters(partial_character_, held_));

  for (size_t i = already_fed; i < held_.size(); ++i) {
    const Stop* stop = feed(held_[i]);
    if (stop && may_stop) {
      stopped_at_ = stop->text();
      return release(i + 1 - (include_stop_ ? 0 : stop->text().size()));
    }
  }

  size_t undecided = 0;
  if (!include_stop_) {
    for (const Stop& stop : stops_) undecided = std::max(undecided, stop.matched());
  }
  return release(held_.size() - undecided);
}

std::string TextStream::finish() {
  if (stopped_at_) return {};
  stops_.clear();
  return std::exchange(held_, {}) + replace_invalid_utf8(std::exchange(partial_character_, {}));
}

}  // namespace isobit
