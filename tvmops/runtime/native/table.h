// The dispatch table, from a call's signature to its route, and the mode that a call is made in.
// The table decides nothing: for a signature that it lacks, it asks Python.
//
// No std::string crosses this interface, since PyPI's MXNet is built with the old ABI for them.
#pragma once

#include <cstring>
#include <string_view>

#include "route.h"

namespace tvmops {

class Key {
 public:
  template <typename... Numbers>
  void Put(Numbers... numbers) {
    (PutOne(static_cast<int64_t>(numbers)), ...);
  }

  void PutFloat(double number) {
    int64_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    PutOne(bits);
  }

  template <typename Range>
  void PutAll(const Range& numbers) {
    for (auto number : numbers) PutOne(number);
  }

  void PutAddress(const void* address) { PutOne(reinterpret_cast<intptr_t>(address)); }

  bool fits() const { return size_ <= kMostWords; }
  const int64_t* begin() const { return words_; }
  const int64_t* end() const { return words_ + size_; }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(words_), size_ * 8}; }

 private:
  static constexpr size_t kMostWords = 192;

  void PutOne(int64_t word) {
    if (size_ < kMostWords) words_[size_] = word;
    ++size_;
  }

  int64_t words_[kMostWords];
  size_t size_ = 0;
};

// A hook's keys begin with its number, the operator's and the mode. Those of functions with this.
constexpr int kFunctionKey = -1;

struct Entry {
  std::vector<int64_t> key;
  std::shared_ptr<const Route> route;

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(key.data()), key.size() * 8};
  }
};

// Null if the table lacks the key.
std::shared_ptr<const Entry> Find(const Key& key);
std::shared_ptr<const Entry> Insert(const Key& key, std::shared_ptr<const Route> route);
// Takes the GIL if the table lacks the key, and throws what Python has raised.
std::shared_ptr<const Entry> FindOrDecide(const Key& key);

constexpr Mode kNoMode = 0;
constexpr Mode kBypass = -1;  // the framework's own operators, unpatched and uncounted

// Set while a tvmops function calls its framework. It outranks the patch and the thread's mode.
Mode& ModeOverride();
// Takes the GIL after the mode has changed.
Mode ThreadMode();
bool IsPatched();

class ScopedMode {
 public:
  explicit ScopedMode(Mode mode) : override_(ModeOverride()), previous_(override_) {
    override_ = mode;
  }
  ~ScopedMode() { override_ = previous_; }

 private:
  Mode& override_;
  const Mode previous_;
};

// What Python holds of a route.
using RouteHandle = std::shared_ptr<Route>;

}  // namespace tvmops
