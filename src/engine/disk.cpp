#include "engine/disk.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>

#include "graph/refuse.hpp"

namespace atrous::engine {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* what, const fs::path& path, int code) {
  throw fs::filesystem_error(what, path, {code, std::generic_category()});
}

/// A pipe or a device could block for ever, and must not be replaced.
void check_regular(const fs::path& path, fs::file_status status) {
  if (fs::is_directory(status)) fail("not a file", path, EISDIR);
  if (fs::exists(status) && !fs::is_regular_file(status)) graph::refuse("it is no regular file");
}

std::int64_t size_of_regular(const fs::path& path) {
  check_regular(path, fs::status(path));
  return static_cast<std::int64_t>(fs::file_size(path));
}

bool write_all(int descriptor, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes = bytes.subspan(count);
  }
  return true;
}

}  // namespace

InputFile::InputFile(const fs::path& path)
    : path_(path),
      size_(size_of_regular(path)),
      descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail("cannot open", path, errno);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = pread(descriptor_, target.data(), target.size(), offset);
    if (count == 0) graph::refuse("it is cut short");
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read", path_, errno);
    target = target.subspan(count);
    offset += count;
  }
}

void replace_file(const fs::path& path, std::span<const std::span<const std::byte>> parts) {
  const fs::path target = fs::weakly_canonical(path);  // A link stays a link.
  const fs::file_status old = fs::status(target);
  check_regular(path, old);
  if (fs::exists(old) && access(target.c_str(), W_OK) != 0) fail("cannot write", path, errno);

  const fs::path draft =
      target.parent_path() / (".atrous-" + std::to_string(std::random_device()()));
  const auto mode = fs::exists(old) ? static_cast<mode_t>(old.permissions()) : mode_t{0666};
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0) fail("cannot write", path, errno);

  int code = 0;
  for (const std::span<const std::byte> part : parts) {
    if (code == 0 && !write_all(descriptor, part)) code = errno;
  }
  if (code == 0 && fsync(descriptor) != 0) code = errno;
  if (close(descriptor) != 0 && code == 0) code = errno;
  if (code == 0 && rename(draft.c_str(), target.c_str()) != 0) code = errno;
  if (code != 0) {
    unlink(draft.c_str());
    fail("cannot write", path, code);
  }
}

}  // namespace atrous::engine
