#pragma once

#include <cstdint>
#include <vector>

#include "atrous/problem.hpp"

// The operation as plain float64 loops: the oracle that tests judge the back ends by.
namespace atrous::reference {

/// Dense, in PyTorch's order. Empty means absent.
using Values = std::vector<double>;

struct Inputs {
  Values x;
  Values weight;
  Values bias;
  Values residual;
  Values gamma;
  Values beta;
  Values running_mean;
  Values running_var;
};

struct Forward {
  Values mean;
  Values variance;  ///< Biased.
  Values before_pre;
  Values before_mid;
  Values before_post;
  Values y;
};

struct Gradients {
  Values dx;
  Values dresidual;
  Values dweight;
  Values dbias;
  Values dgamma;
  Values dbeta;
};

Forward forward(const Problem& problem, const Inputs& inputs);
Gradients backward(const Problem& problem, const Inputs& inputs, const Forward& forward,
                   const Values& dy);

}  // namespace atrous::reference
