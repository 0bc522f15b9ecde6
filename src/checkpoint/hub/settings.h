// The environment variables of huggingface_hub, with its meanings and defaults.
#pragma once

#include <filesystem>
#include <string>

namespace isobit {

struct HubSettings {
  std::string endpoint;  // no trailing slash
  std::string token;     // may be empty
  std::string ca_bundle;
  std::filesystem::path cache;
  bool offline = false;
  bool show_progress = true;
  int metadata_timeout = 0;  // seconds
  int download_timeout = 0;  // seconds without data

  static HubSettings from_environment();
};

// The text of a one-line file without the space around it. Empty if there is no such file.
std::string read_line_if_present(const std::filesystem::path& path);

}  // namespace isobit
