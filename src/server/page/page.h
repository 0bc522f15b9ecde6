// The chat page's files, which the build embeds in the program.
#pragma once

#include <span>
#include <string_view>

namespace isobit {

// The page may load only its own files and call only its own server, and no text of any origin can become markup.
constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

struct PageFile {
  std::string_view path;  // of the URL: "/" or "/page/NAME"
  std::string_view content_type;
  std::string_view body;
};

std::span<const PageFile> page_files();

}  // namespace isobit
