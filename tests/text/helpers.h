#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "base/error.h"

namespace isobit {

inline const std::filesystem::path kShared = std::filesystem::path(ISOBIT_SOURCE_DIR) / ".." / "shared";

// Reads the shared data, or skips.
template <typename Base = testing::Test>
class WithSharedData : public Base {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(kShared)) GTEST_SKIP() << kShared << " is absent";
  }
};

class ModelFolder {
 public:
  ModelFolder() {
    static int count = 0;
    path_ = std::filesystem::temp_directory_path() / fmt::format("isobit-text-{}-{}", getpid(), count++);
    std::filesystem::create_directories(path_);
  }
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;
  ~ModelFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }
  void write(std::string_view name, std::string_view text) const { std::ofstream(path_ / name) << text; }

 private:
  std::filesystem::path path_;
};

template <typename Action>
testing::AssertionResult fails_with(std::string_view part, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the error was: " << error.what();
  }
  return testing::AssertionFailure() << "there was no error";
}

inline std::string repeat(std::string_view text, int count) {
  std::string repeated;
  for (int i = 0; i < count; ++i) repeated += text;
  return repeated;
}

}  // namespace isobit
