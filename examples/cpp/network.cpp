// Runs a small residual network on the CPU in one call.
#include <atrous/network.hpp>

#include <array>
#include <cstdio>
#include <new>
#include <vector>

int main() {
  using atrous::Graph;
  constexpr std::int64_t channels = 8;
  constexpr std::int64_t length = 100;

  // Three layers of x + relu(conv(x)), and a crop of what the padding has reached.
  Graph graph;
  int x = graph.add(Graph::Input{.channels = channels});
  for (const std::int64_t dilation : {1, 2, 4}) {
    const atrous::Layer layer{.in_channels = channels,
                              .out_channels = channels,
                              .kernel_size = 3,
                              .dilation = dilation,
                              .pad_left = dilation,
                              .pad_right = dilation,
                              .mid = atrous::Activation::relu()};
    x = graph.add(Graph::Conv{.layer = layer, .x = x, .residual = x});
  }
  graph.outputs = {graph.add(Graph::Crop{.x = x, .left = 7, .right = 7})};
  const atrous::Network network(graph);

  atrous::Context context;
  const atrous::Schedule schedule = network.schedule({.batch = 1, .lengths = {length}}, context);
  constexpr std::align_val_t alignment{atrous::workspace_alignment};
  context.workspace_bytes = schedule.workspace_bytes();
  context.workspace = operator new(context.workspace_bytes, alignment);

  // Each layer adds half the mean of its window.
  const std::vector<float> weight(channels * channels * 3, 0.5F / (channels * 3));
  const std::vector<atrous::LayerWeights> weights(3, {.weight = {weight.data()}});
  const std::vector<float> input(channels * length, 1);
  const std::int64_t output_length = schedule.output_shapes()[0].length;
  std::vector<float> output(channels * output_length);
  const std::array inputs{atrous::Signal::dense(input.data(), channels, length)};
  const std::array outputs{atrous::MutableSignal::dense(output.data(), channels, output_length)};

  schedule.run({.inputs = inputs, .weights = weights, .outputs = outputs}, context);
  operator delete(context.workspace, alignment);
  std::printf("%lld positions of %.3f, which is 1.5 cubed\n", static_cast<long long>(output_length),
              output[0]);
}
