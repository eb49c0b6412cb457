#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

namespace atrous::plan {

/// The answers to the last few questions.
template <class Question, class Answer, std::size_t Capacity = 64>
class Recent {
 public:
  static constexpr std::size_t capacity = Capacity;

  /// Calls `work_out` only for a new question. Looks at the latest first.
  template <class WorkOut>
  Answer answer(const Question& question, WorkOut work_out) {
    for (std::size_t age = 1; age <= std::min(count_, capacity); ++age) {
      const auto& entry = entries_[(count_ - age) % capacity];
      if (entry.first == question) return entry.second;
    }
    const Answer found = work_out();
    entries_[count_++ % capacity] = {question, found};
    return found;
  }

 private:
  std::array<std::pair<Question, Answer>, capacity> entries_{};
  std::size_t count_ = 0;
};

}  // namespace atrous::plan
