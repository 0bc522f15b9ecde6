#include "checkpoint/gguf/gguf_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/sizes.h"
#include "checkpoint/gguf/file_names.h"

namespace isobit {
namespace {

const std::map<std::string_view, std::string_view> kFamilies{
    {"llama", "llama"},    {"qwen2", "qwen2"},           {"qwen3", "qwen3"},  {"qwen3moe", "qwen3_moe"},
    {"qwen35", "qwen3_5"}, {"qwen35moe", "qwen3_5_moe"}, {"gemma3", "gemma3"}};

// ggml's types. One is supported if a format has its name.
const std::map<uint32_t, std::string_view> kTypeNames{
    {0, "F32"},      {1, "F16"},     {2, "Q4_0"},     {3, "Q4_1"},   {6, "Q5_0"},    {7, "Q5_1"},   {8, "Q8_0"},
    {9, "Q8_1"},     {10, "Q2_K"},   {11, "Q3_K"},    {12, "Q4_K"},  {13, "Q5_K"},   {14, "Q6_K"},  {15, "Q8_K"},
    {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {20, "IQ4_NL"}, {21, "IQ3_S"}, {22, "IQ2_S"},
    {23, "IQ4_XS"},  {24, "I8"},     {25, "I16"},     {26, "I32"},   {27, "I64"},    {28, "F64"},   {29, "IQ1_M"},
    {30, "BF16"},    {34, "TQ1_0"},  {35, "TQ2_0"},   {39, "MXFP4"}, {40, "NVFP4"},  {41, "Q1_0"}};

Format format_of(const GgufFile& file, const GgufFile::Tensor& tensor) {
  const auto known = kTypeNames.find(tensor.type);
  const std::string type = known == kTypeNames.end() ? std::to_string(tensor.type) : std::string(known->second);
  if (const std::optional<Format> format = find_format(type)) return *format;
  std::vector<std::string_view> supported;
  for (const auto& [id, name] : kTypeNames) {
    if (find_format(name)) supported.push_back(name);
  }
  fail("{}: {:?} has the type {}, which is not supported; choose a file that holds only {}", file.path(),
       excerpt(tensor.name), type, fmt::join(supported, ", "));
}

StoredTensor locate(const GgufFile& file, const GgufFile::Tensor& tensor) {
  const Format format = format_of(file, tensor);
  const int64_t block = block_values(format);
  if (tensor.shape.back() % block != 0) {
    file.fail_damaged(fmt::format("the rows of {:?} are not whole blocks", excerpt(tensor.name)));
  }
  std::vector<int64_t> factors = tensor.shape;
  factors.back() /= block;
  factors.push_back(static_cast<int64_t>(stored_bytes(format, block)));
  const int64_t size = checked_product(factors, fmt::format("{}: {:?}", file.path(), excerpt(tensor.name)));
  return {
      .name = std::string(tensor.name), .format = format, .shape = tensor.shape, .bytes = file.bytes_of(tensor, size)};
}

}  // namespace

GgufModel::GgufModel(ModelFiles& files, const std::string& name, Fetch fetch) {
  const auto add_part = [&](const std::string& part) {
    if (!files.has(part)) files.fail_for_lack_of(part == name ? name : fmt::format("{}, a part of {}", part, name));
    if (fetch == Fetch::kWhole) files.fetch(part);
    return &parts_.emplace_back(files.fetch_header(part));
  };
  const GgufFile& first = *add_part(name);
  const int count = first.count("split.count").value_or(1);
  require(count <= 1 || (name_of_part(name, 1) && first.count("split.no") == 0),
          "{} is one of {} parts, which must keep their names, such as x-00001-of-{:05}.gguf", path(), count, count);

  const std::string_view kind = first.text("general.type").value_or("model");
  require(kind == "model", "{} is a GGUF file of the kind {:?}; give the model's own file", path(), excerpt(kind));
  architecture_ = first.text("general.architecture").value_or("");
  const auto family = kFamilies.find(architecture_);
  require(family != kFamilies.end(), "{}: the architecture {:?} is not supported; choose a GGUF file of {}", path(),
          excerpt(architecture_), fmt::join(std::views::keys(kFamilies), ", "));
  family_ = family->second;

  add_tensors(first);
  for (int index = 1; index < count; ++index) {
    const GgufFile& part = *add_part(*name_of_part(name, index + 1));
    require(part.count("split.no") == index && part.count("split.count") == count,
            "{} is not part {} of {}, as its name says; download or copy it again", part.path(), index + 1, count);
    add_tensors(part);
  }
  const size_t expected = count > 1 ? first.count("split.tensors.count").value_or(tensors_.size()) : tensors_.size();
  require(tensors_.size() == expected, "{}: its parts hold {} tensors and not {}, so they are from different saves",
          path(), tensors_.size(), expected);
}

void GgufModel::add_tensors(const GgufFile& part) {
  std::vector<std::pair<uint64_t, uint64_t>> extents;
  for (const GgufFile::Tensor& tensor : part.tensors()) {
    const auto [entry, is_new] = tensors_.emplace(tensor.name, locate(part, tensor));
    if (!is_new) part.fail_damaged(fmt::format("the tensor {:?} is stored twice", excerpt(tensor.name)));
    extents.emplace_back(tensor.offset, tensor.offset + entry->second.bytes.size());
  }
  std::ranges::sort(extents);
  const auto overlap = [](const auto& before, const auto& after) { return before.second > after.first; };
  if (std::ranges::adjacent_find(extents, overlap) != extents.end()) part.fail_damaged("its tensors overlap");
}

const StoredTensor& GgufModel::tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "{} has no tensor {}, which its metadata calls for", path(), name);
  return found->second;
}

}  // namespace isobit
