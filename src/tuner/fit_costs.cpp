// atrous_fit_costs TIMINGS src/plan/costs.hpp: fits the constants, and rewrites that file.
//
// It starts from the constants that it was built with, and keeps each random change that lowers
// the time that the planner would lose against each request's fastest plan.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <random>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

#include "tuner/contest.hpp"
#include "tuner/layers.hpp"

namespace atrous::tuner {
namespace {

using Values = std::array<float, sizeof(plan::Costs) / sizeof(float)>;

/// How much it counts that estimates differ as times do, which keeps a constant true to its name.
constexpr double misfit_weight = 1;
/// Holds back a constant that the timings say little about.
constexpr double drift_weight = 5e-5;
/// The common layers count as this many random ones.
constexpr double common_weight = 4;
constexpr int search_rounds = 15000;

const std::regex definition(R"((float (\w+) = )[0-9.e+]+F;)");

std::vector<std::string> names_in(const std::string& header) {
  std::vector<std::string> names;
  for (std::sregex_iterator match(header.begin(), header.end(), definition), end; match != end;
       ++match)
    names.push_back((*match)[2]);
  if (names.size() != Values{}.size())
    throw Error("this is not the costs.hpp that the tuner was built with");
  return names;
}

/// Three digits, and always a point.
std::string literal_of(float value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.3g", value);
  std::ostringstream digits;
  digits.precision(9);
  digits << std::stod(text.data());
  return digits.str() + (digits.str().find_first_of(".e") == std::string::npos ? ".F" : "F");
}

std::string with_values(std::string header, const Values& values) {
  std::string result;
  std::smatch match;
  for (const float value : values) {
    std::regex_search(header, match, definition);
    result += match.prefix().str() + match[1].str() + literal_of(value) + ";";
    header = match.suffix();
  }
  return result + header;
}

double loss_of(const std::vector<Contest>& contests, const Values& values) {
  double total = 0;
  double weights = 0;
  for (const Contest& contest : contests) {
    const Score score = contest.score(std::bit_cast<plan::Costs>(values));
    const double weight = contest.layer() < common_layers ? common_weight : 1;
    total += weight * (score.likely_regret + misfit_weight * score.misfit);
    weights += weight;
  }
  const auto start = std::bit_cast<Values>(plan::Costs{});
  double drift = 0;
  for (std::size_t i = 0; i < values.size(); ++i)
    drift += std::pow(std::log(values[i] / start[i]), 2);
  return total / weights + drift_weight * drift;
}

Values fit(const std::vector<Contest>& contests, const std::vector<std::string>& names) {
  auto best = std::bit_cast<Values>(plan::Costs{});
  double lowest = loss_of(contests, best);
  std::mt19937 random(0);
  for (int round = 0; round < search_rounds; ++round) {
    // Steps of all sizes, and often of several constants, as one can make up for another.
    const double step = std::ldexp(0.8, -static_cast<int>(random() % 5));
    Values trial = best;
    for (auto count = 1 + random() % 4; count > 0; --count) {
      const std::size_t i = random() % trial.size();
      trial[i] *=
          static_cast<float>(std::exp(step * (static_cast<double>(random()) * 0x1p-31 - 1)));
      if (names[i].ends_with("share") || names[i].ends_with("friction"))
        trial[i] = std::min(trial[i], 1.F);
    }
    if (const double loss = loss_of(contests, trial); loss < lowest) {
      best = trial;
      lowest = loss;
    }
  }
  return best;
}

void report(const char* heading, const std::vector<Contest>& contests, const Values& values) {
  std::printf("%s, the pick is slower than the fastest plan by:\n", heading);
  const auto print = [&](const char* name, auto includes) {
    double logs = 0;
    double worst = 0;
    int count = 0;
    for (const Contest& contest : contests) {
      if (!includes(contest.layer())) continue;
      const double regret = contest.score(std::bit_cast<plan::Costs>(values)).regret;
      logs += std::log1p(regret);
      worst = std::max(worst, regret);
      ++count;
    }
    std::printf("  %-16s %5.2f%% in geometric mean, %4.1f%% at worst, of %d passes\n", name,
                100 * std::expm1(logs / std::max(count, 1)), 100 * worst, count);
  };
  print("common layers", [](int layer) { return layer < common_layers; });
  print("random layers", [](int layer) { return layer >= common_layers && !is_held_out(layer); });
  print("held-out layers", is_held_out);
}

void refit(const std::string& timings_path, const std::string& header_path) {
  std::ifstream timings(timings_path);
  std::ostringstream header;
  if (!timings) throw Error("cannot read " + timings_path);
  if (!(header << std::ifstream(header_path).rdbuf())) throw Error("cannot read " + header_path);
  const std::vector<std::string> names = names_in(header.str());
  std::vector<Contest> contests;
  for (const Timings& request : read_timings(timings)) contests.emplace_back(request);
  if (contests.empty()) throw Error(timings_path + " has no timings");

  report("Before", contests, std::bit_cast<Values>(plan::Costs{}));
  std::vector<Contest> seen = contests;
  std::erase_if(seen, [](const Contest& contest) { return is_held_out(contest.layer()); });
  report("Fitted without the held-out layers", contests, fit(seen, names));
  const Values values = fit(contests, names);
  report("Fitted to all, as written", contests, values);
  if (!(std::ofstream(header_path) << with_values(header.str(), values) << std::flush))
    throw Error("cannot write " + header_path);
}

}  // namespace
}  // namespace atrous::tuner

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: atrous_fit_costs TIMINGS src/plan/costs.hpp\n";
    return 2;
  }
  try {
    atrous::tuner::refit(arguments[1], arguments[2]);
  } catch (const atrous::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
