#pragma once

#include "engine/frozen.hpp"

namespace atrous::engine {

void substitute(const Frozen& frozen, const Engine::Shape& shape, Signal x,
                const Engine::Changes& changes, MutableSignal y, const Context& context);

}  // namespace atrous::engine
