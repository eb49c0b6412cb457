// The file that the tuner's two programs share. It is text: a heading, and then for each request a
// line of its numbers, followed by a line for each plan with its cycles and its description.
#pragma once

#include <cstdint>
#include <istream>
#include <map>
#include <ostream>
#include <sstream>
#include <string>
#include <type_traits>
#include <vector>

#include "atrous/context.hpp"
#include "plan/steering.hpp"

namespace atrous::tuner {

inline constexpr const char* timings_heading = "atrous plan timings, version 1";

struct Timings {
  int layer = 0;  ///< The same for all passes of one layer.
  plan::Planned kernel{};
  plan::Request request;
  std::map<std::string, float> cycles;  ///< Of the whole call, by the plan's description.
};

template <class MaybeConstTimings, class Visit>
void for_each_number(MaybeConstTimings& timings, Visit visit) {
  auto& shape = timings.request.shape;
  auto& machine = timings.request.machine;
  [&](auto&... numbers) { (visit(numbers), ...); }(
      timings.layer, timings.kernel, shape.batch, shape.in_channels, shape.out_channels,
      shape.in_length, shape.out_length, shape.taps, shape.dilation, shape.pad_left,
      shape.element_bytes, shape.products, shape.flips_weights, shape.is_gradient, shape.addend,
      shape.has_known_range, shape.follows_statistics, shape.has_plain_weights, machine.wgmma,
      machine.multiprocessors, machine.shared_bytes, timings.request.has_rider);
}

inline void write(std::ostream& file, const Timings& timings) {
  file << "request";
  for_each_number(timings, [&](auto number) { file << ' ' << static_cast<std::int64_t>(number); });
  for (const auto& [words, cycles] : timings.cycles) file << '\n' << cycles << ' ' << words;
  file << '\n' << std::flush;
}

inline std::vector<Timings> read_timings(std::istream& file) {
  std::string line;
  if (!std::getline(file, line) || line != timings_heading)
    throw Error(std::string("the timings must start with the line: ") + timings_heading);
  std::vector<Timings> all;
  while (std::getline(file, line)) {
    std::istringstream parts(line);
    if (line.starts_with("request")) {
      parts.ignore(sizeof "request");
      for_each_number(all.emplace_back(), [&]<class Number>(Number& number) {
        std::int64_t value = 0;
        parts >> value;
        number = static_cast<Number>(value);
      });
    } else {
      float cycles = 0;
      std::string words;
      std::getline(parts >> cycles >> std::ws, words);
      if (!all.empty()) all.back().cycles[words] = cycles;
    }
    if (parts.fail() || all.empty()) throw Error("the timings have a broken line: " + line);
  }
  return all;
}

}  // namespace atrous::tuner
