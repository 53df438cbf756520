// How calls of one signature are served. tvmops/runtime/table.py builds routes, and the frameworks'
// hooks run them on a call's arrays, which a route knows by their positions.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "launch.h"
#include "python.h"

namespace tvmops {

struct Counter {
  std::atomic<int64_t> calls, nanoseconds;
};

using Mode = int64_t;  // the number of a Python `Mode`
constexpr int kScratch = -1;

// Any thread may drop it, with or without the GIL.
using PythonObject = std::shared_ptr<PyObject>;

// An array that the framework is to allocate. The dtype is the framework's number for it.
struct Layout {
  int dtype;
  std::vector<int64_t> sizes, strides;
};

struct Step {
  Launch launch;
  // For each operand, its position among the call's arrays, or kScratch. An output in the position
  // of an input is updated in place, as a running mean is.
  std::vector<int> arrays;
  bool works_in_place;
  bool may_copy;  // whether the kernel is to run even where that takes copies
  Counter* calls;
  Counter* detours;  // the calls whose arrays it could not take
};

// Work that is left to the framework.
struct Fallback {
  int output;  // its position, or kScratch for the whole call
  Counter* calls;
};

struct Route {
  std::vector<Step> steps;  // one that may write over an input comes last
  std::vector<Fallback> fallbacks;
  std::vector<Launch> adds;  // of two vectors of each dtype, for outputs that accumulate
  std::vector<std::pair<int, Layout>> copies;  // inputs that kernels need in another layout
  std::vector<std::optional<Layout>> results;
  std::vector<std::pair<int, std::shared_ptr<const Route>>> other_gpus;

  // The rest is for the tvmops functions.
  std::shared_ptr<const Route> backward;  // its results are the first arrays' gradients
  bool has_residual = false;  // it computes relu(core + the last array)
  PythonObject function;  // the framework's operator
  Mode function_mode = 0;  // in which the hooks serve what `function` calls
  PythonObject helper;     // see each framework's functions.cc
};

enum class Write { kNever, kOverwrite, kAdd };

struct Array {
  void* data = nullptr;
  size_t bytes = 0;
  Write write = Write::kOverwrite;
};

// One call's arrays, and where its kernels run.
struct Execution {
  const Array* arrays;
  int device_id;
  void* stream;
  // Memory for one step, in any state and at any alignment. Empty if the framework gave none.
  std::function<void*(size_t bytes)> scratch;

  // False if the framework has to serve the call after all.
  bool CanRun(const Route& route) const;
  void Run(const Route& route, const Step& step) const;
  void Run(const Route& route) const;
};

inline void Count(Counter* counter) {
  if (counter) counter->calls.fetch_add(1, std::memory_order_relaxed);
}

extern bool is_timing;

// Adds the time of its scope to counters. A GPU works later, so only a CPU's calls are timed.
class Stopwatch {
 public:
  explicit Stopwatch(const Step& step) : step_(&step) { Start(step.launch.device_type == kCpu); }
  // The parts of a call that the framework serves share its time equally.
  Stopwatch(const Route& route, bool is_on_cpu) : parts_(&route.fallbacks) { Start(is_on_cpu); }
  Stopwatch(const Stopwatch&) = delete;

  ~Stopwatch() {
    if (!start_) return;
    const int64_t nanoseconds = std::chrono::nanoseconds(Clock::now() - *start_).count();
    if (step_) {
      if (step_->calls) step_->calls->nanoseconds += nanoseconds;
      return;
    }
    for (const Fallback& part : *parts_) part.calls->nanoseconds += nanoseconds / parts_->size();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Start(bool is_on_cpu) {
    if (is_timing && is_on_cpu) start_ = Clock::now();
  }

  const Step* step_ = nullptr;
  const std::vector<Fallback>* parts_ = nullptr;
  std::optional<Clock::time_point> start_;
};

inline void CountDetours(const Route& route) {
  for (const Step& step : route.steps) Count(step.detours);
}

inline bool Reads(const Route& route, int array) {
  for (const Step& step : route.steps) {
    for (int i = 0; i < step.launch.inputs; ++i) {
      if (step.arrays[i] == array) return true;
    }
  }
  return false;
}

bool IsCapturing(void* stream);

}  // namespace tvmops
