// Streams audio through a saved network on the CPU, as it arrives.
//
// The input and the output are raw 32-bit floats with their channels interleaved:
//   sox in.wav -t f32 - | atrous_stream network.safetensors | sox -t f32 -r 16000 -c 1 - out.wav
#include <atrous/engine.hpp>

#include <cstdio>
#include <exception>
#include <stdexcept>
#include <vector>

namespace {

constexpr std::int64_t chunk_frames = 256;

/// Frames in both orders: interleaved for the pipes, and a row for each channel for atrous.
class Frames {
 public:
  explicit Frames(std::int64_t channels) : channels_(channels) {}

  atrous::MutableSignal rows(std::int64_t count) {
    rows_.resize(count * channels_);
    count_ = count;
    return atrous::MutableSignal::dense(rows_.data(), channels_, count);
  }

  /// Returns how many there were.
  std::int64_t read(std::int64_t most) {
    interleaved_.resize(most * channels_);
    const std::size_t frame_bytes = channels_ * sizeof(float);
    const std::size_t bytes = std::fread(interleaved_.data(), 1, most * frame_bytes, stdin);
    if (std::ferror(stdin) != 0) throw std::runtime_error("cannot read the input");
    if (bytes % frame_bytes != 0) throw std::runtime_error("the input ends within a frame");
    rows(static_cast<std::int64_t>(bytes / frame_bytes));
    for (std::int64_t i = 0; i < count_ * channels_; ++i) rows_[in_rows(i)] = interleaved_[i];
    return count_;
  }

  void write() {
    if (count_ == 0) return;
    interleaved_.resize(rows_.size());
    for (std::int64_t i = 0; i < count_ * channels_; ++i) interleaved_[i] = rows_[in_rows(i)];
    if (std::fwrite(interleaved_.data(), sizeof(float), rows_.size(), stdout) < rows_.size() ||
        std::fflush(stdout) != 0) {
      throw std::runtime_error("cannot write the output");
    }
  }

 private:
  [[nodiscard]] std::int64_t in_rows(std::int64_t index) const {
    return index % channels_ * count_ + index / channels_;
  }

  std::int64_t channels_;
  std::int64_t count_ = 0;
  std::vector<float> interleaved_;
  std::vector<float> rows_;
};

void stream_through(const char* path) {
  const atrous::Context context;
  const atrous::Engine engine = atrous::Engine::load(path, context);
  if (engine.format().type != atrous::DataType::f32) {
    throw std::runtime_error("this example takes networks of float32");
  }
  atrous::Stream stream = engine.stream({.batch = 1, .length = chunk_frames}, context);
  std::fprintf(stderr, "The delay is %lld frames\n", static_cast<long long>(stream.delay()));

  Frames input(engine.input_channels());
  Frames output(engine.output_channels());
  while (const std::int64_t count = input.read(chunk_frames)) {
    stream.push(count, input.rows(count), output.rows(stream.push_length(count)), context);
    output.write();
  }
  stream.flush(output.rows(stream.flush_length()), context);
  output.write();
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) {
    std::fprintf(stderr, "usage: atrous_stream NETWORK <input.f32 >output.f32\n");
    return 2;
  }
  try {
    stream_through(arguments[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "atrous_stream: %s\n", error.what());
    return 1;
  }
}
