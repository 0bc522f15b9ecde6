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

// Turns the first `visible` scores into weights, and zeroes the rest of `count`.
Softmax weigh(float* scores, int visible, int count, float score_scale) {
  const float best = highest(scores, visible);
  Floats total = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Floats below = hn::Sub(load(scores + i, visible - i, -kInfinity), splat(best));
    const Floats weights = exp_of_negative(hn::Mul(below, splat(score_scale)));
    total = hn::Add(total, weights);
    store(weights, scores + i);
  }
  return {.highest = best, .total = hn::ReduceSum(kFloats, total)};
}

class Attender {
 public:
  Attender(const Step& step, const Attention& layer, bool float32_cache, Matrix projected, Operand out)
      : step_(step),
        layer_(layer),
        shape_(layer.shape),
        page_(shape_, kPanelWidth, float32_cache),
        layout_(float32_cache ? Layout(Plain<F32>{}) : Bf16Halves{}),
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
    if (std::holds_alternative<Bf16Halves>(layout_)) {
      write_entry<Bf16Halves>(key, value, position % kPageTokens, head);
    } else {
      write_entry<Plain<F32>>(key, value, position % kPageTokens, head);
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
    if (split * kSplitTokens > step_.tokens[row].position) return;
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
    Softmax* merged = saved_partial(kv_head, query, 0, splits);
    auto* values = reinterpret_cast<float*>(merged + 1);
    for (int split = 1; split * kSplitTokens <= position(query); ++split) {
      const Softmax* next = saved_partial(kv_head, query, split, splits);
      merge(*merged, values, *next, reinterpret_cast<const float*>(next + 1));
    }
    finish(kv_head, query, *merged, values);
  }

 private:
  int position(int query) const { return step_.tokens[query / group_].position; }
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
      if constexpr (std::is_same_v<Stored, Bf16>) {
        return Bf16::nearest(x);
      } else {
        return F32{x};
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
    attend_split(block, queries, 0, merged);
    for (int split = 1; split * kSplitTokens <= position(block.first + block.count - 1); ++split) {
      attend_split(block, queries, split, next);
      for (int i = 0; i < block.count; ++i) {
        if (split * kSplitTokens > position(block.first + i)) continue;
        merge(merged.softmax[i], merged.values[i], next.softmax[i], next.values[i]);
      }
    }
    for (int i = 0; i < block.count; ++i) finish(block.kv_head, block.first + i, merged.softmax[i], merged.values[i]);
  }

  // Keys that only the block's later queries see have weight zero for the earlier ones, which changes no bit.
  void attend_split(const Block& block, const Queries& queries, int split, Partials& out) const {
    HWY_ALIGN float scores[kBlockQueries][kScoreStride];
    const int start = split * kSplitTokens;
    const int last = position(block.first + block.count - 1);
    const int keys = std::min(kSplitTokens, last + 1 - start);
    const auto page = [&](int key) {
      return cached_head(block.first / group_, block.kv_head, std::min(start + key, last));
    };

    for (int key = 0; key < keys; key += kPageTokens) {
      const bool more = key + kPageTokens < keys;
      multiply(layout_, {.x = reinterpret_cast<const std::byte*>(queries.values),
                         .x_row_bytes = sizeof(queries.values[0]),
                         .rows = block.count,
                         .inputs = dim_,
                         .panels = page(key),
                         .panel_bytes = page_.key_panel_bytes,
                         .panel_count = ceil_div(std::min(kPageTokens, keys - key), kPanelWidth),
                         .upcoming = more ? page(key + kPageTokens) : page(0) + page_.values_offset,
                         .out = &scores[0][key],
                         .out_stride = kScoreStride});
    }
    for (int i = 0; i < block.count; ++i) {
      const int visible = std::clamp(position(block.first + i) + 1 - start, 0, keys);
      out.softmax[i] = weigh(scores[i], visible, keys, layer_.score_scale);
    }
    for (int key = 0; key < keys; key += kPageTokens) {
      const bool more = key + kPageTokens < keys;
      multiply(layout_, {.x = reinterpret_cast<const std::byte*>(&scores[0][key]),
                         .x_row_bytes = sizeof(scores[0]),
                         .rows = block.count,
                         .inputs = std::min(kPageTokens, keys - key),
                         .panels = page(key) + page_.values_offset,
                         .panel_bytes = page_.value_panel_bytes,
                         .panel_count = ceil_div(dim_, kPanelWidth),
                         .upcoming = page(key + kPageTokens) + (more ? page_.values_offset : 0),
                         .out = out.values[0],
                         .out_stride = kHeadStride,
                         .accumulate = key > 0});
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
  Layout layout_;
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
