// Saved networks, whole and damaged.
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>

#include "engine/crc32.hpp"
#include "support/engine_case.hpp"

namespace atrous::test {
namespace {

namespace fs = std::filesystem;

class SavedNetwork : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  [[nodiscard]] std::string contents() const {
    std::ostringstream bytes;
    bytes << std::ifstream(path_, std::ios::binary).rdbuf();
    return bytes.str();
  }

  /// Empty if the bytes load.
  [[nodiscard]] std::string complaint_about(const std::string& bytes) const {
    fs::remove(path_);
    std::ofstream(path_, std::ios::binary) << bytes;
    try {
      static_cast<void>(Engine::load(path_, {}));
      return {};
    } catch (const Error& error) {
      return error.what();
    }
  }

  fs::path folder_ = fs::path(testing::TempDir()) / ("atrous-" + std::to_string(getpid()));
  fs::path path_ = folder_ / "network.safetensors";
};

/// A file's header and the rest. Edits keep the header's size true.
struct Parts {
  explicit Parts(const std::string& bytes) {
    std::uint64_t size = 0;
    std::memcpy(&size, bytes.data(), sizeof(size));
    header = bytes.substr(sizeof(size), size);
    data = bytes.substr(sizeof(size) + size);
  }

  [[nodiscard]] Parts with(const std::string& old_text, const std::string& new_text) const {
    Parts edited = *this;
    edited.header.replace(header.find(old_text), old_text.size(), new_text);
    return edited;
  }
  [[nodiscard]] Parts unchecked() const { return with("atrous.crc32", "note"); }
  [[nodiscard]] std::string bytes() const {
    const std::uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
  }

  std::string header;
  std::string data;
};

/// Keeps the JSON well formed, so that the checks behind the parser get their turn.
void replace_a_number(std::string& header, Random& random) {
  const char* const digits = "0123456789";
  const std::size_t colon = header.find(':', random.between(0, std::ssize(header)));
  if (colon == std::string::npos) return;
  const std::size_t first = header.find_first_of(digits, colon);
  if (first == std::string::npos) return;
  header.replace(first, header.find_first_not_of(digits, first) - first,
                 random.pick({"0", "1", "2", "3", "5", "40", "-1", "1048576", "1073741824",
                              "2147483648", "1099511627776", "9223372036854775807",
                              "-9223372036854775808", "1e300", "null", "[]"}));
}

void damage(std::string& bytes, Random& random) {
  const int64_t place = random.between(0, std::ssize(bytes) - 1);
  const int64_t kind = random.between(0, 2);
  if (kind == 0) {
    bytes[place] = static_cast<char>(bytes[place] ^ 1 << random.between(0, 7));
  } else if (kind == 1) {
    bytes.erase(place, random.between(1, 40));
  } else {
    bytes.insert(place, bytes.substr(random.between(0, std::ssize(bytes) - 1), 40));
  }
}

/// A network that loads must also run, or refuse the call.
void try_all_calls(const Engine& engine) {
  constexpr int64_t length = 40;
  if (engine.input_channels() > 100 || engine.output_channels() > 100) return;
  const DataType type = engine.format().type;
  Tensor x(type, 1, engine.input_channels(), length);
  const auto attempt = [](const auto& call) {
    try {
      call();
    } catch (const Error&) {
      return false;
    }
    return true;
  };
  int64_t outputs = 0;
  if (!attempt([&] { outputs = engine.output_length(length); }) || outputs > 10000) return;
  Tensor y(type, 1, engine.output_channels(), outputs);
  const int64_t position = 7;
  attempt([&] { engine.run({1, length}, x.signal(), y.signal(), {}); });
  attempt([&] {
    engine.substitute({1, length}, x.signal(), {{&position, 1}, x.array().data}, y.signal(), {});
  });
  attempt([&] { engine.stream({}, {}).push(length, x.signal(), y.signal(), {}); });
}

TEST(Checksum, IsZlibs) {
  const std::string text = "The quick brown fox jumps over the lazy dog";
  const auto bytes = std::as_bytes(std::span(text));
  EXPECT_EQ(engine::crc32(bytes), 0x414fa339);
  EXPECT_EQ(engine::crc32(bytes.subspan(5), engine::crc32(bytes.first(5))), 0x414fa339);
}

TEST_F(SavedNetwork, GivesTheSameBits) {
  Random random(1);
  for (int i = 0; i < 25; ++i) {
    EngineCase c = EngineCase::draw(random, {}, 1);
    c.engine.save(path_);
    const std::string saved = contents();
    const Engine loaded = Engine::load(path_, {});
    ASSERT_EQ(c.output_of(loaded, {}), c.output_of(c.engine, {})) << i;
    loaded.save(path_);
    ASSERT_EQ(contents(), saved) << i;
  }
}

TEST_F(SavedNetwork, ErrorsNameTheCause) {
  EngineCase(splice_graph(2), {1, {1}}, {}).engine.save(path_);
  const std::string good = contents();
  const Parts parts(good);
  std::string flipped = good;
  flipped.back() ^= 1;
  const std::pair<std::string, const char*> cases[] = {
      {"", "it is empty"},
      {good.substr(0, 5), "cut short"},
      {good.substr(0, 100), "cut short"},
      {good.substr(0, good.size() - 3), "cut short by 3 bytes"},
      {good + "extra", "5 bytes after its tensors"},
      {flipped, "checksum"},
      {parts.with("dilation\\\":25", "dilation\\\":24").bytes(), "checksum"},
      {"PK\3\4 and the rest of a PyTorch checkpoint", "no safetensors file"},
      {std::string(8, '\x7f') + "{}", "the limit is"},
      {parts.with(parts.header, "{\"a\":" + std::string(100000, '[')).bytes(), "no JSON object"},
      {parts.with(parts.header, "{}").bytes(), "holds no atrous network"},
      {parts.with("version\":\"1", "version\":\"2").bytes(), "version \"2\""},
      {parts.with("\\\"crop", "\\\"pool").bytes(), "\"pool\" is unknown"},
      {parts.with("\\\"left", "\\\"step\\\":2,\\\"left").bytes(), "\"step\" is unknown"},
      {parts.with("\"1.weight", "\"1.wait").bytes(), "1.weight is missing"},
      {parts.with("[2,4,1]", "[4,2,1]").bytes(), "must have shape (2, 4, 1)"},
      {parts.with("\\\"x\\\":0", "\\\"x\\\":7").bytes(), "node 1: tensor 7 does not exist"},
  };
  for (const auto& [bytes, cause] : cases) {
    const std::string complaint = complaint_about(bytes);
    EXPECT_NE(complaint.find(cause), std::string::npos) << complaint << " lacks " << cause;
    EXPECT_NE(complaint.find(path_.string()), std::string::npos);
  }
  EXPECT_EQ(complaint_about(parts.unchecked().bytes()), "");
  EXPECT_THROW(Engine::load(folder_ / "missing", {}), fs::filesystem_error);
  EXPECT_THROW(Engine::load(folder_, {}), fs::filesystem_error);
}

TEST_F(SavedNetwork, DamageIsRefusedOrHarmless) {
  Random random(2);
  for (int i = 0; i < 10; ++i) {
    EngineCase c = EngineCase::draw(random, {}, 1);
    c.engine.save(path_);
    const std::string good = contents();
    const Values expected = c.output_of(c.engine, {});
    for (int j = 0; j < 40; ++j) {
      std::string bytes = good;
      damage(bytes, random);
      if (!complaint_about(bytes).empty()) continue;
      ASSERT_EQ(c.output_of(Engine::load(path_, {}), {}), expected) << i << " " << j;
    }
  }
}

TEST_F(SavedNetwork, HostileNumbersCrashNothing) {
  Random random(3);
  const Allocator modest = [](std::size_t bytes) -> std::shared_ptr<void> {
    if (bytes > 1 << 22) return nullptr;
    const auto owner = std::make_shared<Workspace>(Context{}, bytes);
    return {owner, owner->context().workspace};
  };
  int loaded = 0;
  for (int i = 0; i < 20; ++i) {
    EngineCase::draw(random, {}, 1).engine.save(path_);
    const Parts good = Parts(contents()).unchecked();
    for (int j = 0; j < 40; ++j) {
      Parts parts = good;
      for (int64_t k = random.between(1, 2); k > 0; --k) replace_a_number(parts.header, random);
      if (!complaint_about(parts.bytes()).empty()) continue;
      try_all_calls(Engine::load(path_, {}, modest));
      ++loaded;
    }
  }
  EXPECT_GT(loaded, 50);
}

TEST_F(SavedNetwork, AFailedSaveLeavesTheOldFile) {
  EngineCase(splice_graph(2), {1, {1}}, {}).engine.save(path_);
  const std::string old = contents();
  const EngineCase larger(splice_graph(4), {1, {1}}, {});

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{old.size(), usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  bool has_failed = false;
  try {
    larger.engine.save(path_);
  } catch (const fs::filesystem_error&) {
    has_failed = true;
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_TRUE(has_failed);
  EXPECT_EQ(contents(), old);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

}  // namespace
}  // namespace atrous::test
