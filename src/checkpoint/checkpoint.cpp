#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "checkpoint/built_in_shapes.h"
#include "checkpoint/config_json.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/gguf_config.h"
#include "checkpoint/model_files.h"
#include "checkpoint/weights.h"

namespace isobit {
namespace {

namespace fs = std::filesystem;

class OpenCheckpoint final : public Checkpoint {
 public:
  OpenCheckpoint(Configs configs, fs::path text_source, std::unique_ptr<Weights> weights)
      : configs_(std::move(configs)), text_source_(std::move(text_source)), weights_(std::move(weights)) {}

  const ModelConfig& config() const override { return configs_.model; }
  const GenerationConfig& generation_config() const override { return configs_.generation; }
  const fs::path& text_source() const override { return text_source_; }
  StoredTensor tensor(const std::string& name, std::vector<int64_t> shape) override {
    return weights_->tensor(name, std::move(shape));
  }
  void read(StoredTensor& tensor) override { weights_->read(tensor); }
  void release(const StoredTensor& tensor) override { weights_->release(tensor); }

 private:
  Configs configs_;
  fs::path text_source_;
  std::unique_ptr<Weights> weights_;
};

struct Location {
  std::unique_ptr<ModelFiles> files;
  std::optional<std::string> gguf;  // the first part's name
};

// A model is in transformers' layout if it has one of the files `wanted`, or else no GGUF file.
Location locate(const std::string& model, const std::string& revision, std::initializer_list<const char*> wanted) {
  std::error_code ignored;
  const fs::path path(model);
  const bool is_local = fs::is_symlink(path, ignored) || fs::exists(path, ignored);
  if (is_local && !fs::is_directory(path, ignored)) {
    const std::string name = path.filename();
    return {ModelFiles::open(path.has_parent_path() ? path.parent_path() : ".", revision),
            name_of_part(name, 1).value_or(name)};
  }
  const size_t colon = is_local ? std::string::npos : model.rfind(':');
  const std::string tag = colon == std::string::npos ? "" : model.substr(colon + 1);
  require(is_local || !tag.empty() || !model.ends_with(".gguf"),
          "there is no file {:?}; for one on the hub, write OWNER/NAME:FILE", model);
  Location location{ModelFiles::open(model.substr(0, colon), revision)};
  const auto has = [&](const char* name) { return location.files->has(name); };
  if (!tag.empty() || std::ranges::none_of(wanted, has)) location.gguf = choose_gguf(*location.files, tag);
  return location;
}

std::unique_ptr<Checkpoint> open_gguf(ModelFiles& files, const std::string& name, const CheckpointSource& source) {
  // The headers come first, so that a file is refused before a long download.
  auto model = std::make_unique<GgufModel>(files, name, GgufModel::Fetch::kHeaders);
  if (!source.headers_only) model = std::make_unique<GgufModel>(files, name, GgufModel::Fetch::kWhole);
  Configs configs = read_gguf_configs(*model, source);
  auto weights = source.dummy ? make_dummy_weights(configs.model) : open_gguf_weights(std::move(model), configs.model);
  return std::make_unique<OpenCheckpoint>(std::move(configs), files.folder() / name, std::move(weights));
}

Configs read_configs(ModelFiles& files, const CheckpointSource& source) {
  if (!files.fetch("config.json")) files.fail_for_lack_of("config.json and no GGUF file");
  const fs::path config = files.folder() / "config.json";
  const std::string text = read_text(config);
  refuse_lfs_pointer(text, config);
  Configs configs = parse_config(text, config, source);
  if (files.fetch("generation_config.json")) {
    const fs::path generation = files.folder() / "generation_config.json";
    add_generation_config(read_text(generation), generation, configs);
  }
  return configs;
}

void fetch_tokenizer(ModelFiles& files) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}) files.fetch(name);
  if (!files.fetch("chat_template.jinja")) files.fetch("chat_template.json");
}

}  // namespace

std::unique_ptr<Checkpoint> Checkpoint::open(const CheckpointSource& source) {
  std::error_code ignored;
  const auto built_in = built_in_config(source.model);
  if (source.dummy && built_in && !fs::is_directory(source.model, ignored)) {
    Configs configs = parse_config(*built_in, source.model, source);
    auto weights = make_dummy_weights(configs.model);
    return std::make_unique<OpenCheckpoint>(std::move(configs), fs::path(), std::move(weights));
  }
  const auto [files, gguf] =
      source.dummy ? locate(source.model, source.revision, {"config.json"})
                   : locate(source.model, source.revision, {"model.safetensors", "model.safetensors.index.json"});
  if (gguf) return open_gguf(*files, *gguf, source);
  Configs configs = read_configs(*files, source);
  fetch_tokenizer(*files);
  auto weights = source.dummy ? make_dummy_weights(configs.model) : open_safetensors(*files, configs.model);
  return std::make_unique<OpenCheckpoint>(std::move(configs), files->folder(), std::move(weights));
}

fs::path find_text_source(const std::string& model, const std::string& revision) {
  const auto [files, gguf] = locate(model, revision, {"tokenizer.json"});
  if (gguf && !files->fetch(*gguf)) files->fail_for_lack_of(*gguf);
  if (gguf) return files->folder() / *gguf;
  fetch_tokenizer(*files);
  return files->folder();
}

}  // namespace isobit
