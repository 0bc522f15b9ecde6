// Attention in one form for prompt and generated tokens: a block of queries that share a key head meets one split of
// the keys at a time.
#include "backend/cpu/kernels.h"
#include "backend/cpu/mixer_memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlockQueries = 8 * kTileRows;
constexpr int kHeadStride = row_bytes(kMaxHeadDim) / sizeof(float);
constexpr int kScoreStride = row_bytes(kSplitTokens) / sizeof(float);
static_assert(kPageTokens % kPanelWidth == 0 && kMaxHeadDim % kPanelWidth == 0);

// Consecutive queries of one span and key head. They are numbered row * (heads / kv_heads) + head within the group.
struct Block {
  int kv_head;
  int first;
  int count;
};

// What some keys give each query of a block.
struct Partials {
  HWY_ALIGN float values[kBlockQueries][kHeadStride];
  Softmax softmax[kBlockQueries];
};

struct Queries {
  HWY_ALIGN float values[kBlockQueries][kHeadStride];
};

// Keys, counted from the start of a split.
struct Keys {
  int first;
  int end;
};

// Turns the visible scores into weights, and zeroes the rest of `all`. A key's lane depends only on its position.
Softmax weigh(float* scores, Keys visible, Keys all, float score_scale) {
  const int first = all.first / kLanes * kLanes;
  std::fill(scores + first, scores + visible.first, -kInfinity);
  const float best = highest(scores + first, visible.end - first);
  Floats total = splat(0);
  for (int i = first; i < all.end; i += kLanes) {
    const Floats below = hn::Sub(load(scores + i, visible.end - i, -kInfinity), splat(best));
    const Floats weights = exp_of_negative(hn::Mul(below, splat(score_scale)));
    total = hn::Add(total, weights);
    store(weights, scores + i);
  }
  return {.highest = best, .total = hn::ReduceSum(kFloats, total)};
}

// Scales a head for FP8, and returns the exponent field of the factor that undoes it.
uint8_t fit_to_fp8(float* head, int dim) {
  constexpr int kMantissaBits = 23;
  uint32_t largest = 8 << kMantissaBits;  // which keeps the factor finite
  for (int i = 0; i < dim; ++i) largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(head[i])));
  const uint32_t exponent = largest >> kMantissaBits;
  scale(head, dim, std::bit_cast<float>((2 * 127 + 7 - exponent) << kMantissaBits));
  static_assert(kFp8Shortfall == 1 << 8);
  return std::min(exponent - 7 + 8, 255U);
}

// For magnitudes up to 256.
Fp8 nearest_fp8(float value) {
  const float binade = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7F800000);
  const float rounder = std::max(binade, 0x1p-6F) * 0x1p20F;  // whose last bit is worth one step of FP8
  const F16 magnitude = F16::nearest((std::abs(value) + rounder - rounder) / kFp8Shortfall);
  return {static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) | magnitude.bits >> 7)};
}

// Multiplies a page's worth of scores or weights by the scales of their keys or values.
void apply_scales(const std::byte* exponents, float* scores) {
  const hn::Rebind<uint8_t, decltype(kInts)> bytes;
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const Ints fields = hn::PromoteTo(kInts, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(exponents) + i));
    store(hn::Mul(load(scores + i), hn::BitCast(kFloats, hn::ShiftLeft<23>(fields))), scores + i);
  }
}

class Attender {
 public:
  Attender(const Step& step, const Attention& layer, bool float32_cache, Matrix projected, Operand out)
      : step_(step),
        layer_(layer),
        shape_(layer.shape),
        page_(shape_, kPanelWidth, float32_cache),
        projected_(projected),
        out_(out),
        dim_(shape_.head_dim),
        group_(shape_.heads / shape_.kv_heads) {}

  void append(int row, int kv_head) const {
    HWY_ALIGN float key[kMaxHeadDim];
    prepare(row, shape_.key_column() + kv_head * dim_, layer_.key_norm, key);
    const float* value = projected_.row(row) + shape_.value_column() + kv_head * dim_;
    const int position = step_.tokens[row].position;
    std::byte* head = cached_head(row, kv_head, position);
    const int token = position % kPageTokens;
    if (shape_.fp8_cache) {
      HWY_ALIGN float scaled_value[kMaxHeadDim];
      std::copy_n(value, dim_, scaled_value);
      head[page_.scales_offset + token] = std::byte{fit_to_fp8(key, dim_)};
      head[page_.scales_offset + kPageTokens + token] = std::byte{fit_to_fp8(scaled_value, dim_)};
      write_entry<Plain<Fp8>>(key, scaled_value, token, head);
    } else if (std::holds_alternative<Bf16Halves>(page_.layout)) {
      write_entry<Bf16Halves>(key, value, token, head);
    } else {
      write_entry<Plain<F32>>(key, value, token, head);
    }
  }

  // The rows of a span are taken in runs; this does the one that starts at `row`, if any does.
  void attend_from(int row, int kv_head) const {
    const Span& span = step_.spans[step_.tokens[row].span];
    const int run_rows = std::max(1, kBlockQueries / group_);
    if ((row - span.first_row) % run_rows != 0) return;
    const int end = std::min(row + run_rows, span.first_row + span.rows) * group_;
    for (int first = row * group_; first < end; first += kBlockQueries) {
      attend({kv_head, first, std::min(kBlockQueries, end - first)});
    }
  }

  // Leaves one split of one row in the workspace, which has room for `splits` of them per query.
  void attend_apart(int row, int kv_head, int split, int splits) const {
    if (split < first_split(row * group_) || split > last_split(row * group_)) return;
    for (int member = 0; member < group_; member += kBlockQueries) {
      const Block block{kv_head, row * group_ + member, std::min(kBlockQueries, group_ - member)};
      Queries queries;
      Partials partials;
      prepare_queries(block, queries);
      attend_split(block, queries, split, partials);
      for (int i = 0; i < block.count; ++i) {
        Softmax* saved = saved_partial(kv_head, block.first + i, split, splits);
        *saved = partials.softmax[i];
        std::copy_n(partials.values[i], dim_, reinterpret_cast<float*>(saved + 1));
      }
    }
  }

  void join_splits(int kv_head, int query, int splits) const {
    Softmax* merged = saved_partial(kv_head, query, first_split(query), splits);
    auto* values = reinterpret_cast<float*>(merged + 1);
    for (int split = first_split(query) + 1; split <= last_split(query); ++split) {
      const Softmax* next = saved_partial(kv_head, query, split, splits);
      merge(*merged, values, *next, reinterpret_cast<const float*>(next + 1));
    }
    finish(kv_head, query, *merged, values);
  }

 private:
  int position(int query) const { return step_.tokens[query / group_].position; }
  int first_key(int query) const { return shape_.window > 0 ? std::max(0, position(query) + 1 - shape_.window) : 0; }
  int first_split(int query) const { return first_key(query) / kSplitTokens; }
  int last_split(int query) const { return position(query) / kSplitTokens; }
  int head(int kv_head, int query) const { return kv_head * group_ + query % group_; }

  std::byte* cached_head(int row, int kv_head, int position) const {
    const int32_t page = step_.pages[step_.spans[step_.tokens[row].span].first_page + position / kPageTokens];
    return layer_.cache + page * page_.bytes + kv_head * page_.head_bytes;
  }

  Softmax* saved_partial(int kv_head, int query, int split, int splits) const {
    const size_t index = (size_t{1} * kv_head * step_.rows * group_ + query) * splits + split;
    return reinterpret_cast<Softmax*>(layer_.workspace + index * partial_bytes(shape_));
  }

  // Norms and turns one head.
  void prepare(int row, int column, const Norm& norm, float* out) const {
    const float* input = projected_.row(row) + column;
    const Normalizer normed(norm, input, dim_);
    for (int i = 0; i < dim_; i += kLanes) store(normed(input, i, dim_ - i), out + i);
    const int pairs = layer_.rotations.columns / 2;
    const float* rotation = layer_.rotations.row(row);
    for (int i = 0; i < pairs; i += kLanes) {
      const int left = pairs - i;
      const Floats cosine = load(rotation + i, left);
      const Floats sine = load(rotation + pairs + i, left);
      const Floats first = load(out + i, left);
      const Floats second = load(out + pairs + i, left);
      store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), out + i, left);
      store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), out + pairs + i, left);
    }
  }

  void prepare_queries(const Block& block, Queries& queries) const {
    for (int i = 0; i < block.count; ++i) {
      const int query = block.first + i;
      prepare(query / group_, head(block.kv_head, query) * shape_.query_stride(), layer_.query_norm, queries.values[i]);
    }
  }

  template <typename L>
  void write_entry(const float* key, const float* value, int token, std::byte* head) const {
    using Stored = L::Block;
    const auto narrow = [](float x) {
      if constexpr (std::is_same_v<Stored, Fp8>) {
        return nearest_fp8(x);
      } else {
        return Stored::nearest(x);
      }
    };
    auto* keys = reinterpret_cast<Stored*>(head + token / kPanelWidth * page_.key_panel_bytes);
    auto* values = reinterpret_cast<Stored*>(head + page_.values_offset);
    for (int i = 0; i < dim_; ++i) {
      keys[panel_index<L>(token % kPanelWidth, i, kPanelWidth)] = narrow(key[i]);
      Stored* panel = values + i / kPanelWidth * kPanelWidth * kPageTokens;
      panel[panel_index<L>(i % kPanelWidth, token, kPanelWidth)] = narrow(value[i]);
    }
  }

  void attend(const Block& block) const {
    Queries queries;
    Partials merged;
    Partials next;
    prepare_queries(block, queries);
    attend_split(block, queries, first_split(block.first), merged);
    for (int split = first_split(block.first) + 1; split <= last_split(block.first + block.count - 1); ++split) {
      attend_split(block, queries, split, next);
      for (int i = 0; i < block.count; ++i) {
        if (split == first_split(block.first + i)) {
          merged.softmax[i] = next.softmax[i];
          std::copy_n(next.values[i], dim_, merged.values[i]);
        } else if (split <= last_split(block.first + i)) {
          merge(merged.softmax[i], merged.values[i], next.softmax[i], next.values[i]);
        }
      }
    }
    for (int i = 0; i < block.count; ++i) finish(block.kv_head, block.first + i, merged.softmax[i], merged.values[i]);
  }

  // Keys that only some of the block's queries see have weight zero for the others, which changes no bit.
  void attend_split(const Block& block, const Queries& queries, int split, Partials& out) const {
    HWY_ALIGN float scores[kBlockQueries][kScoreStride];
    const int start = split * kSplitTokens;
    const int last = position(block.first + block.count - 1);
    const Keys keys{std::max(0, first_key(block.first) - start), std::min(kSplitTokens, last + 1 - start)};
    const int first_page = keys.first / kPageTokens * kPageTokens;
    const auto page = [&](int key) {
      return cached_head(block.first / group_, block.kv_head, std::min(start + key, last));
    };
    const auto scale_scores = [&](int key, size_t offset) {
      for (int i = 0; shape_.fp8_cache && i < block.count; ++i) apply_scales(page(key) + offset, &scores[i][key]);
    };

    for (int key = first_page; key < keys.end; key += kPageTokens) {
      const bool more = key + kPageTokens < keys.end;
      multiply(page_.layout, {.x = reinterpret_cast<const std::byte*>(queries.values),
                              .x_row_bytes = sizeof(queries.values[0]),
                              .rows = block.count,
                              .inputs = dim_,
                              .panels = page(key),
                              .panel_bytes = page_.key_panel_bytes,
                              .panel_count = ceil_div(std::min(kPageTokens, keys.end - key), kPanelWidth),
                              .upcoming = more ? page(key + kPageTokens) : page(first_page) + page_.values_offset,
                              .out = &scores[0][key],
                              .out_stride = kScoreStride});
      scale_scores(key, page_.scales_offset);
    }
    for (int i = 0; i < block.count; ++i) {
      const Keys visible{std::clamp(first_key(block.first + i) - start, keys.first, keys.end),
                         std::clamp(position(block.first + i) + 1 - start, keys.first, keys.end)};
      out.softmax[i] = weigh(scores[i], visible, keys, layer_.score_scale);
    }
    for (int key = first_page; key < keys.end; key += kPageTokens) {
      const bool more = key + kPageTokens < keys.end;
      const int first = std::max(key, keys.first);
      scale_scores(key, page_.scales_offset + kPageTokens);
      multiply(page_.layout, {.x = reinterpret_cast<const std::byte*>(&scores[0][first]),
                              .x_row_bytes = sizeof(scores[0]),
                              .rows = block.count,
                              .inputs = std::min(key + kPageTokens, keys.end) - first,
                              .panels = page(key) + page_.values_offset + (first - key) * page_.step_bytes,
                              .panel_bytes = page_.value_panel_bytes,
                              .panel_count = ceil_div(dim_, kPanelWidth),
                              .upcoming = page(key + kPageTokens) + (more ? page_.values_offset : 0),
                              .out = out.values[0],
                              .out_stride = kHeadStride,
                              .accumulate = key > first_page});
    }
  }

  void merge(Softmax& merged, float* values, Softmax next, const float* next_values) const {
    const float best = std::max(merged.highest, next.highest);
    const Floats fade = exp_of_negative(splat((merged.highest - best) * layer_.score_scale));
    const Floats next_fade = exp_of_negative(splat((next.highest - best) * layer_.score_scale));
    merged = {.highest = best, .total = merged.total * hn::GetLane(fade) + next.total * hn::GetLane(next_fade)};
    for (int i = 0; i < dim_; i += kLanes) {
      const Floats added = hn::Mul(load(next_values + i, dim_ - i), next_fade);
      store(hn::MulAdd(load(values + i, dim_ - i), fade, added), values + i, dim_ - i);
    }
  }

  void finish(int kv_head, int query, Softmax softmax, const float* values) const {
    const int row = query / group_;
    const int query_head = head(kv_head, query);
    const float* gates = projected_.row(row) + query_head * shape_.query_stride() + dim_;
    for (int i = 0; i < dim_; i += kLanes) {
      Floats mixed = hn::Div(load(values + i, dim_ - i), splat(softmax.total));
      if (shape_.gated) mixed = gated_by(load(gates + i, dim_ - i), mixed);
      store_operand(mixed, out_, row, query_head * dim_ + i, dim_ - i);
    }
  }

  const Step& step_;
  const Attention& layer_;
  const AttentionShape& shape_;
  KvPage page_;
  Matrix projected_;
  Operand out_;
  int dim_;
  int group_;
};

}  // namespace

void attention(ThreadPool& pool, const Step& step, const Attention& layer, bool float32_cache, Matrix projected,
               Operand out) {
  const Attender attender(step, layer, float32_cache, projected, out);
  const int rows = step.rows;
  const int head_rows = layer.shape.kv_heads * rows;
  pool.run(head_rows, [&](int index, int /*thread*/) { attender.append(index % rows, index / rows); });

  int splits = 1;
  if (rows <= max_rows_to_spread(layer.shape, pool.threads())) {
    for (int row = 0; row < rows; ++row) splits = std::max(splits, step.tokens[row].position / kSplitTokens + 1);
  }
  if (splits == 1) {
    // Later rows take longer, so they go first.
    pool.run(head_rows,
             [&](int index, int /*thread*/) { attender.attend_from(rows - 1 - index % rows, index / rows); });
    return;
  }
  pool.run(head_rows * splits, [&](int index, int /*thread*/) {
    attender.attend_apart(index / splits % rows, index / splits / rows, index % splits, splits);
  });
  const int queries = rows * layer.shape.heads / layer.shape.kv_heads;
  pool.run(layer.shape.kv_heads * queries,
           [&](int index, int /*thread*/) { attender.join_splits(index / queries, index % queries, splits); });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
