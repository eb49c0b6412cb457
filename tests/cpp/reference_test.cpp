#include "support/block.hpp"

namespace atrous::test {
namespace {

TEST(Reference, GradientsMatchFiniteDifferences) {
  for (const Norm norm : {Norm::none, Norm::running, Norm::batch}) {
    Problem problem = same_length({2, 2, 6, 2, 3}, norm);
    problem.out_channels = 3;
    problem.pad_left = 4;
    problem.mid = Activation::leaky_relu(0.3F);
    problem.post = Activation::leaky_relu(0.1F);
    const Block block(problem);
    const Values dy = block.dy.values();
    reference::Inputs inputs = block.inputs();

    const auto differences = [&](Values& input) {
      constexpr double step = 1e-6;
      Values gradient;
      for (double& value : input) {
        const double original = value;
        value = original + step;
        const Values above = reference::forward(problem, inputs).y;
        value = original - step;
        const Values below = reference::forward(problem, inputs).y;
        value = original;
        double change = 0;
        for (std::size_t i = 0; i < dy.size(); ++i) change += dy[i] * (above[i] - below[i]);
        gradient.push_back(change / (2 * step));
      }
      return gradient;
    };
    const auto gradients =
        reference::backward(problem, inputs, reference::forward(problem, inputs), dy);
    EXPECT_TRUE(is_close(gradients.dx, differences(inputs.x), 1e-7));
    EXPECT_TRUE(is_close(gradients.dresidual, differences(inputs.residual), 1e-7));
    EXPECT_TRUE(is_close(gradients.dweight, differences(inputs.weight), 1e-7));
    EXPECT_TRUE(is_close(gradients.dbias, differences(inputs.bias), 1e-7));
    EXPECT_TRUE(is_close(gradients.dgamma, differences(inputs.gamma), 1e-7));
    EXPECT_TRUE(is_close(gradients.dbeta, differences(inputs.beta), 1e-7));
  }
}

}  // namespace
}  // namespace atrous::test
