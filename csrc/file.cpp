// A saved file ends in the zip comment `porosx format=<number> sha256=<digest of every byte before it>`.
#include <porosx/runtime.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "sha256.h"

namespace porosx {
namespace {

constexpr int kFormat = 2;
constexpr std::size_t kDigest = 64, kTail = 128;
constexpr std::string_view kFormatKey = "porosx format=", kDigestKey = " sha256=";

}  // namespace

void check_file(const std::string& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  std::ifstream file(path, std::ios::binary);
  if (error || !file) throw std::runtime_error("cannot read " + path + (error ? ": " + error.message() : ""));

  std::string tail(std::min<std::uintmax_t>(size, kTail), '\0');
  file.seekg(-static_cast<std::streamoff>(tail.size()), std::ios::end);
  file.read(tail.data(), static_cast<std::streamsize>(tail.size()));
  const auto format_at = tail.rfind(kFormatKey), digest_at = tail.rfind(kDigestKey);
  if (format_at == tail.npos || digest_at == tail.npos || digest_at < format_at) {
    throw std::runtime_error(path + " has no digest: it is cut short, or porosx.save did not write it");
  }

  file.seekg(0);
  if (tail.substr(digest_at + kDigestKey.size()) != sha256(file, size - std::min(size, kDigest))) {
    throw std::runtime_error(path + " is damaged: its digest does not match; copy or save it again");
  }
  const auto format = tail.substr(format_at + kFormatKey.size(), digest_at - format_at - kFormatKey.size());
  if (format.size() != 1 || format < "1" || format > std::to_string(kFormat)) {
    throw std::runtime_error(path + " has format " + format + ", and this runtime reads formats up to " +
                             std::to_string(kFormat) + "; build a newer one");
  }
}

}  // namespace porosx
