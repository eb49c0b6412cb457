#pragma once

#include <variant>

#include "cpu/direct_form.hpp"
#include "cpu/dot_form.hpp"
#include "cpu/spectral_form.hpp"

namespace atrous::cpu {

/// The sums of the forward pass or of the input gradient, in the form that suits the shape.
class Convolution {
 public:
  using Form = std::variant<DirectForm, DotForm, SpectralForm>;

  explicit Convolution(const ConvJob& job);

  [[nodiscard]] const Form& form() const { return form_; }
  [[nodiscard]] int64_t tile_count() const;
  [[nodiscard]] int64_t workspace_floats() const;

  void run(Array weight, float* workspace, const Epilogue& epilogue, const Context& context) const;

 private:
  Form form_;
};

}  // namespace atrous::cpu
