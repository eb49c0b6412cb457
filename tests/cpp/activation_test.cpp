// Each kind of activation: its definition against PyTorch's values, and the back ends against that.
#include "activation.hpp"

#include <set>
#include <vector>

#include "support/block.hpp"

namespace atrous::test {
namespace {

struct Example {
  Activation activation;
  Values outputs;  // Of `inputs`.
};

const Values inputs{-2, -0.5, 0.25, 3};
const std::vector<Example> examples{
    {{}, {-2, -0.5, 0.25, 3}},
    {Activation::relu(), {0, 0, 0.25, 3}},
    {Activation::leaky_relu(0.25F), {-0.5, -0.125, 0.25, 3}},
};

bool can_follow_the_residual(Activation activation) {
  return with_kind(activation,
                   []<class Function>(Function) { return HasGradientAtOutput<Function>; });
}

TEST(Activation, EachKindHasAnExample) {
  std::set<Activation::Kind> kinds;
  for (const Example& example : examples) kinds.insert(example.activation.kind);
  EXPECT_EQ(kinds.size(), activation_kinds);
}

template <class Function>
void expect_defined_right(Function function, double x, double y) {
  constexpr double step = 1e-6;
  const double derivative = (function.value(x + step) - function.value(x - step)) / (2 * step);
  EXPECT_NEAR(function.value(x), y, 1e-6) << "at " << x;
  EXPECT_NEAR(gradient_at(ActivationEnd::input, function, x, 3.0), 3 * derivative, 1e-6);
  if (HasGradientAtOutput<Function>) {
    EXPECT_NEAR(gradient_at(ActivationEnd::output, function, y, 3.0), 3 * derivative, 1e-5);
  }
}

TEST(Activation, ValuesAndDerivativesAreRight) {
  for (const Example& example : examples) {
    with_activation(example.activation, [&](auto function) {
      for (std::size_t i = 0; i < inputs.size(); ++i)
        expect_defined_right(function, inputs[i], example.outputs[i]);
    });
  }
}

TEST_P(OnEveryBackend, EachActivationIsRightInEachPlace) {
  for (const Example& example : examples) {
    for (Activation Problem::* place : {&Problem::pre, &Problem::mid, &Problem::post}) {
      if (place == &Problem::post && !can_follow_the_residual(example.activation)) continue;
      Problem problem = same_length({2, 5, 37, 3, 2});
      problem.*place = example.activation;
      Block(problem).expect_correct(context());
    }
  }
}

}  // namespace
}  // namespace atrous::test
