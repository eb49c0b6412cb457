#pragma once

#include <cstddef>

#include "atrous/atrous.hpp"

// Each function throws an Error that names what is wrong.
namespace atrous {

void validate(const Problem& problem);
void validate(const Problem& problem, const ForwardArgs& args);
void validate(const Problem& problem, const BackwardArgs& args);
void validate(const Problem& problem, const StatisticsGradientArgs& args);
void validate_moments(const Problem& problem, Signal x, const double* moments);
void validate_workspace(const Context& context, std::size_t needed);

}  // namespace atrous
