#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace isobit {

// A model's folder, which lasts for one test.
class FolderTest : public testing::Test {
 protected:
  FolderTest() : folder_(testing::TempDir() + "isobit-XXXXXX") { EXPECT_NE(mkdtemp(folder_.data()), nullptr); }
  ~FolderTest() override { std::filesystem::remove_all(folder_); }

  void write(const std::string& name, std::string_view bytes) const {
    std::ofstream(std::filesystem::path(folder_) / name, std::ios::binary) << bytes;
  }

  std::string folder_;
};

// Whether `action` fails with a message that holds `expected`.
inline testing::AssertionResult fails_with(std::string_view expected, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(expected) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "expected \"" << expected << "\" in: " << error.what();
  }
  return testing::AssertionFailure() << "no error; expected \"" << expected << "\"";
}

}  // namespace isobit
