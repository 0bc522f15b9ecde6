#include "engine/expert_log.h"

#include <algorithm>

namespace isobit {

int16_t* ExpertLog::row_at(const Batch& batch, const Span& span, int position) {
  std::vector<int16_t>& page = pages_[batch.pages[span.first_page + position / kPageTokens]];
  page.resize(kPageTokens * row_size_);
  return &page[position % kPageTokens * row_size_];
}

void ExpertLog::record(const Batch& batch, std::span<const int32_t> chosen) {
  for (const Copy& copy : batch.copies) {
    if (copy.store == kPages && pages_.contains(copy.from)) pages_[copy.to] = pages_.at(copy.from);
  }
  for (const int index : batch.logged_spans) {
    const Span& span = batch.spans[index];
    for (int row = 0; row < span.rows; ++row) {
      int16_t* out = row_at(batch, span, span.position + row);
      for (size_t layer = 0; layer < static_cast<size_t>(shape_.layers); ++layer) {
        out = std::copy_n(&chosen[(layer * batch.tokens.size() + span.first_row + row) * shape_.top_k], shape_.top_k,
                          out);
      }
    }
  }
}

void ExpertLog::extend(std::vector<int16_t>& rows, const Batch& batch, const Span& span) {
  for (auto position = static_cast<int>(rows.size() / row_size_); position < span.position + span.rows; ++position) {
    const int16_t* row = row_at(batch, span, position);
    rows.insert(rows.end(), row, row + row_size_);
  }
}

}  // namespace isobit
