#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace atrous::engine {

/// The values of the keys that were asked for last. Threads may share it.
template <class Key, class Value, std::size_t capacity>
class Remembered {
 public:
  template <class Make>
  std::shared_ptr<Value> find_or(Key key, const Make& make) {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(newest_first_, key, &Entry::first);
    if (known != newest_first_.end()) {
      newest_first_.splice(newest_first_.begin(), newest_first_, known);
    } else {
      newest_first_.emplace_front(std::move(key), make());
      if (newest_first_.size() > capacity) newest_first_.pop_back();
    }
    return newest_first_.front().second;
  }

 private:
  using Entry = std::pair<Key, std::shared_ptr<Value>>;

  std::mutex mutex_;
  std::list<Entry> newest_first_;
};

}  // namespace atrous::engine
