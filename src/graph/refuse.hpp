#pragma once

#include <sstream>

#include "atrous/context.hpp"

namespace atrous::graph {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

/// Runs `check`, and puts "layer 3: " or the like before its complaint.
template <class Check>
void check_part(const char* part, std::size_t index, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    refuse(part, " ", index, ": ", error.what());
  }
}

}  // namespace atrous::graph
