#pragma once

#include "pass.hpp"
#include "reference/reference.hpp"

// The passes in float64. They read the host's memory, and return what the pass would write,
// densely.
namespace atrous::reference {

Values map(const pass::Map& map);
Values filter(const pass::Filter& filter);
Values softmax(const pass::Softmax& softmax);

struct Measured {
  Values means;
  Values inv_stds;
};
Measured measure(const pass::Measure& measure);

struct Derived {
  Values weight;
  Values bias;
};
Derived derive(const pass::Derivation& derivation);

}  // namespace atrous::reference
