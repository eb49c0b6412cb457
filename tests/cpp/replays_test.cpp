#include "replays.hpp"

#include <gtest/gtest.h>

#include <array>

namespace atrous {
namespace {

/// Counts what becomes of the calls, which differ in their input's address.
struct Counter {
  int launched = 0;
  int recorded = 0;
  int replayed = 0;
  bool is_worth_recording = true;
  std::array<float, 1000> memory{};
  Replays replays{[this](const std::function<void()>& /*launch_all*/) -> Replays::Launch {
    ++recorded;
    if (!is_worth_recording) return {};
    return [this](const Context& /*context*/) { ++replayed; };
  }};

  void call(int place) {
    const std::array inputs{Signal{&memory.at(place), 1, 1}};
    replays.run({NetworkArgs{.inputs = inputs}, {}}, {}, [this] { ++launched; });
  }
};

TEST(Replays, CallsThatComeBackAreRecordedOnce) {
  Counter counter;
  for (int step = 0; step < 300; ++step) counter.call(step % 3);
  EXPECT_EQ(counter.recorded, 3);
  EXPECT_EQ(counter.launched, 6);
  EXPECT_EQ(counter.replayed, 294);
}

TEST(Replays, CallsThatSoonChangeWasteFewRecordings) {
  Counter counter;
  for (int step = 0; step < 3000; ++step) counter.call(step / 3);
  EXPECT_LE(counter.recorded, 10);
  EXPECT_EQ(counter.launched + counter.replayed, 3000);
}

TEST(Replays, ACallWithoutAGraphIsLaunched) {
  Counter counter{.is_worth_recording = false};
  for (int step = 0; step < 20; ++step) counter.call(0);
  EXPECT_EQ(counter.recorded, 1);
  EXPECT_EQ(counter.launched, 20);
}

TEST(Replays, EachArgumentIsPartOfTheKey) {
  float value = 0;
  std::array<Signal, 1> inputs{};
  std::array<LayerWeights, 1> weights{};
  std::array<void*, 1> saved{};
  std::array<NormUpdate, 1> updates{};
  std::array<MaskDraw, 1> draws{};
  std::array<LayerGradients, 1> targets{};
  GradientArgs gradients{.weights = targets};
  Context context;
  const TrainingArgs args{{inputs, weights}, saved, updates, draws};
  const std::vector<std::function<void()>> changes{[&] { inputs[0].channel_stride = 2; },
                                                   [&] { weights[0].running_var.data = &value; },
                                                   [&] { weights[0].bias.type = DataType::f16; },
                                                   [&] { saved[0] = &value; },
                                                   [&] { updates[0].momentum = 0; },
                                                   [&] { updates[0].momentum.reset(); },
                                                   [&] { draws[0].first_counter = 4; },
                                                   [&] { targets[0].beta.data = &value; },
                                                   [&] { gradients.uses_up_saved = true; },
                                                   [&] { context.workspace = &value; }};
  for (const auto& change : changes) {
    const CallKey before(args, gradients, context);
    EXPECT_EQ(before, CallKey(args, gradients, context));
    change();
    EXPECT_NE(before, CallKey(args, gradients, context));
  }
}

}  // namespace
}  // namespace atrous
