// Files. Where the system fails, these throw std::filesystem::filesystem_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace atrous::engine {

/// A regular file, open for reading.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::span<std::byte> target) const;

 private:
  std::filesystem::path path_;
  std::int64_t size_;
  int descriptor_;
};

/// Puts a file of these parts at `path`, or else leaves what is there.
void replace_file(const std::filesystem::path& path,
                  std::span<const std::span<const std::byte>> parts);

}  // namespace atrous::engine
