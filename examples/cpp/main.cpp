// One training step of y = x + conv(relu(norm(x))) on the CPU, small enough to check by hand.
#include <algorithm>
#include <array>
#include <atrous/atrous.hpp>
#include <cmath>
#include <cstddef>
#include <iostream>
#include <vector>

namespace {

struct alignas(atrous::workspace_alignment) WorkspaceUnit {
  std::array<std::byte, atrous::workspace_alignment> bytes;
};

bool check(const char* name, const std::vector<float>& values, const std::vector<float>& expected) {
  const bool right = std::ranges::equal(values, expected,
                                        [](float a, float b) { return std::abs(a - b) < 1e-5F; });
  std::cout << name << ':';
  for (const float value : values) std::cout << ' ' << value;
  std::cout << (right ? "\n" : " (wrong)\n");
  return right;
}

}  // namespace

int main() {
  const atrous::Problem problem{.batch = 1,
                                .in_channels = 1,
                                .out_channels = 1,
                                .length = 4,
                                .kernel_size = 3,
                                .dilation = 2,
                                .pad_left = 2,
                                .pad_right = 2,
                                .norm = atrous::Norm::batch,
                                .eps = 0,
                                .pre = atrous::Activation::relu()};
  const auto signal = [&](std::vector<float>& values) {
    return atrous::MutableSignal::dense(values.data(), problem.in_channels, problem.length);
  };

  // x has mean 3 and variance 4, so relu(norm(x)) is 1, 0, 0, 1.
  std::vector<float> x{5, 1, 1, 5};
  std::vector<float> weight{1, 2, 3};
  std::vector<float> y(4);
  std::vector<atrous::ChannelNorm> saved_norm(problem.in_channels);
  const atrous::ForwardArgs forward_args{.x = signal(x),
                                         .weight = {weight.data()},
                                         .residual = signal(x),
                                         .y = signal(y),
                                         .saved_norm = saved_norm.data()};

  std::vector<float> dy{1, 1, 1, 1};
  std::vector<float> dx(4);
  std::vector<float> dweight(3);
  const atrous::BackwardArgs backward_args{.dy = signal(dy),
                                           .x = signal(x),
                                           .weight = {weight.data()},
                                           .saved_norm = saved_norm.data(),
                                           .residual_is_x = true,
                                           .dx = signal(dx),
                                           .dweight = {dweight.data()}};

  atrous::Context context;
  context.workspace_bytes =
      std::max(atrous::forward_workspace_bytes(problem, context),
               atrous::backward_workspace_bytes(problem, backward_args, context));
  std::vector<WorkspaceUnit> workspace(context.workspace_bytes / sizeof(WorkspaceUnit) + 1);
  context.workspace = workspace.data();

  atrous::forward(problem, forward_args, context);
  atrous::backward(problem, backward_args, context);

  std::cout << "back end: " << atrous::name_of(atrous::selected_backend(context)) << '\n';
  const bool right = check("y", y, {7, 4, 2, 7}) && check("dx", dx, {0.5, 1, 1, 1.5}) &&
                     check("dweight", dweight, {1, 2, 1});
  return right ? 0 : 1;
}
