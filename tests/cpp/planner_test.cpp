// Choosing among the plans: remembering a choice, and forcing one.
#include "plan/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "atrous/context.hpp"
#include "plan/description.hpp"
#include "plan/recent.hpp"
#include "plan/steering.hpp"

namespace atrous::plan {
namespace {

constexpr Machine hopper{.wgmma = true, .multiprocessors = 132, .shared_bytes = 227 * 1024};
constexpr Problem layer{.batch = 8,
                        .in_channels = 192,
                        .out_channels = 192,
                        .length = 5001,
                        .kernel_size = 3,
                        .dilation = 40,
                        .type = DataType::bf16};

TEST(Recent, WorksOutOnlyWhatIsNewOrForgotten) {
  Recent<int, int> squares;
  int worked_out = 0;
  const auto square = [&](int x) {
    return squares.answer(x, [&] {
      ++worked_out;
      return x * x;
    });
  };
  constexpr int capacity = Recent<int, int>::capacity;
  for (int x = 0; x < 3 * capacity; ++x)
    EXPECT_EQ(square(x % capacity), x % capacity * (x % capacity));
  EXPECT_EQ(worked_out, capacity);
  EXPECT_EQ(square(-3), 9);
  EXPECT_EQ(square(0), 0);
  EXPECT_EQ(worked_out, capacity + 2);
}

class Steered : public testing::Test {
 protected:
  void TearDown() override { stop_steering(); }

  static std::string plan_in_words(Planned kernel) {
    if (kernel == Planned::weight_gradient)
      return describe(plan_weight_gradient(forward_shape(layer), hopper, true));
    return describe(plan_conv(
        kernel == Planned::forward ? forward_shape(layer) : input_gradient_shape(layer), hopper));
  }

  static void expect_each_can_be_forced(Planned kernel) {
    const std::vector<std::string> offered = offered_plans(kernel);
    EXPECT_GT(offered.size(), 10U);
    for (const std::string& words : offered) {
      Steering steering;
      steering.wanted.at(static_cast<int>(kernel)) = words;
      steer(steering);
      EXPECT_EQ(plan_in_words(kernel), words);
      EXPECT_EQ(last_decision(kernel).chosen, words);
    }
  }
};

TEST_F(Steered, EachOfferedPlanCanBeForcedAndNoneIsRemembered) {
  for (const Planned kernel :
       {Planned::forward, Planned::input_gradient, Planned::weight_gradient}) {
    const std::string free_choice = plan_in_words(kernel);
    steer({});
    EXPECT_EQ(last_decision(kernel).chosen, "");
    EXPECT_EQ(plan_in_words(kernel), free_choice);
    expect_each_can_be_forced(kernel);
    stop_steering();
    EXPECT_EQ(plan_in_words(kernel), free_choice);
  }
}

TEST_F(Steered, SomeWordsLeaveTheRestToTheCostModel) {
  steer({{"columns=64  overlaps=1"}});
  const ConvPlan plan = plan_conv(forward_shape(layer), hopper);
  EXPECT_TRUE(plan.columns == 64 && plan.overlaps);
  steer({{"compact=1"}});
  EXPECT_THROW(plan_conv(forward_shape(layer), hopper), Error);
}

TEST_F(Steered, TheMachineCanHaveAnotherSize) {
  steer({.multiprocessors = 5});
  EXPECT_EQ(plan_conv(forward_shape(layer), steered(hopper)).blocks, 5);
  stop_steering();
  EXPECT_EQ(steered(hopper), hopper);
}

TEST_F(Steered, ARefusedRequestChangesNothing) {
  steer({{"columns=64"}});
  EXPECT_THROW(steer({{"columns=128", "", "folded=1"}}), Error);
  EXPECT_THROW(steer({.multiprocessors = -1}), Error);
  EXPECT_EQ(plan_conv(forward_shape(layer), hopper).columns, 64);
}

}  // namespace
}  // namespace atrous::plan
