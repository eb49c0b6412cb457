#include "cpu/fourier_tree.hpp"

#include <array>
#include <cmath>
#include <numbers>

namespace atrous::cpu {

const FourierNode* fourier_tree() {
  static const auto tree = [] {
    constexpr std::int64_t count = max_fourier_length / 2;
    std::array<double, count> angles{0, std::numbers::pi / 4};
    std::array<FourierNode, count> nodes{};
    for (std::int64_t node = 1; node < count; ++node) {
      if (node > 1) angles[node] = (angles[node / 2] + (node % 2 == 0 ? 0 : std::numbers::pi)) / 2;
      const auto real = static_cast<float>(std::cos(angles[node]));
      const auto imaginary = static_cast<float>(std::sin(angles[node]));
      const double square = double{real} * real + double{imaginary} * imaginary;
      nodes[node] = {{real, imaginary},
                     {static_cast<float>(real / square), static_cast<float>(-imaginary / square)}};
    }
    return nodes;
  }();
  return tree.data();
}

}  // namespace atrous::cpu
