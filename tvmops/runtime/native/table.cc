#include "table.h"

#include <pthread.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>

namespace tvmops {
namespace {

// What a Python callback leaves for its caller.
struct Answer {
  std::shared_ptr<const Route> route;
  Mode mode = kNoMode;
  std::string error = "tvmops was interrupted";
  bool is_interrupt = true;
};

struct Thread {
  Mode override = kNoMode;
  Mode mode = kNoMode;
  int64_t generation = -1;  // for which `mode` holds
};

// Never destroyed: a framework's threads may outlive this library's destructors.
struct Table {
  std::mutex mutex;
  std::unordered_map<std::string_view, std::shared_ptr<const Entry>> entries;
  size_t most_entries = 0;
  std::atomic<int64_t> generation{0};
  std::atomic<bool> is_patched{false};
  void (*decide)(Answer*, const int64_t* key, size_t words) = nullptr;
  void (*ask_mode)(Answer*) = nullptr;

  std::mutex released_mutex;
  std::vector<PyObject*> released;  // by threads that may not take the GIL
}& table = *new Table;

thread_local Thread this_thread;

const int kLocksAcrossFork = pthread_atfork(
    [] { table.mutex.lock(), table.released_mutex.lock(); },
    [] { table.released_mutex.unlock(), table.mutex.unlock(); },
    [] { table.released_mutex.unlock(), table.mutex.unlock(); });

[[noreturn]] void Fail(const Answer& answer) {
  if (answer.is_interrupt) PyErr_SetInterrupt();  // a callback cannot raise it
  throw std::runtime_error(answer.error);
}

PythonObject Hold(PyObject* object) {
  if (object == &_Py_NoneStruct) return nullptr;
  Py_IncRef(object);
  return PythonObject(object, [](PyObject* dropped) {
    std::lock_guard lock(table.released_mutex);
    table.released.push_back(dropped);
  });
}

// With the GIL.
void FreeReleased() {
  std::vector<PyObject*> released;
  {
    std::lock_guard lock(table.released_mutex);
    released.swap(table.released);
  }
  for (PyObject* object : released) Py_DecRef(object);
}

Layout NewLayout(int dtype, int rank, const int64_t* sizes, const int64_t* strides) {
  return {dtype, {sizes, sizes + rank}, {strides, strides + rank}};
}

}  // namespace

std::shared_ptr<const Entry> Find(const Key& key) {
  std::lock_guard lock(table.mutex);
  const auto found = table.entries.find(key.bytes());
  return found == table.entries.end() ? nullptr : found->second;
}

std::shared_ptr<const Entry> Insert(const Key& key, std::shared_ptr<const Route> route) {
  auto entry = std::make_shared<const Entry>(Entry{{key.begin(), key.end()}, std::move(route)});
  std::lock_guard lock(table.mutex);
  if (table.entries.size() >= table.most_entries) {
    table.entries.clear();
    ++table.generation;
  }
  return table.entries.emplace(entry->bytes(), entry).first->second;
}

std::shared_ptr<const Entry> FindOrDecide(const Key& key) {
  if (auto entry = Find(key)) return entry;
  Answer answer;
  {
    ScopedMode unpatched(kBypass);
    table.decide(&answer, key.begin(), key.end() - key.begin());
  }
  if (!answer.route) Fail(answer);
  return Insert(key, std::move(answer.route));
}

Mode& ModeOverride() { return this_thread.override; }

Mode ThreadMode() {
  Thread& thread = this_thread;
  if (const int64_t generation = table.generation; thread.generation != generation) {
    Answer answer;
    table.ask_mode(&answer);
    if (!answer.mode) Fail(answer);
    thread.mode = answer.mode;
    thread.generation = generation;
  }
  return thread.mode;
}

bool IsPatched() { return table.is_patched.load(std::memory_order_relaxed); }

// What follows is called by tvmops/runtime/table.py, with the GIL.
extern "C" {

void tvmops_start(decltype(table.decide) decide, decltype(table.ask_mode) ask_mode) {
  table.decide = decide;
  table.ask_mode = ask_mode;
}

void tvmops_clear(size_t most_entries) {
  {
    std::lock_guard lock(table.mutex);
    table.entries.clear();
    table.most_entries = most_entries;
    ++table.generation;
  }
  FreeReleased();
}

int64_t tvmops_generation() { return table.generation; }
void tvmops_set_timing(bool is_on) { is_timing = is_on; }

void tvmops_set_patched(bool is_patched) { table.is_patched = is_patched; }
void tvmops_forget_mode() { this_thread.generation = -1; }
Mode tvmops_override_mode(Mode mode) { return std::exchange(this_thread.override, mode); }

void tvmops_answer_route(Answer* answer, RouteHandle* route) { answer->route = *route; }
void tvmops_answer_mode(Answer* answer, Mode mode) { answer->mode = mode; }

void tvmops_answer_error(Answer* answer, const char* message) {
  answer->error = message;
  answer->is_interrupt = false;
}

RouteHandle* tvmops_new_route() { return new RouteHandle(std::make_shared<Route>()); }
void tvmops_free_route(RouteHandle* route) { delete route; }

void tvmops_add_step(RouteHandle* route, const Launch* launch, const int64_t* arrays,
                     bool works_in_place, bool may_copy, Counter* calls, Counter* detours) {
  (*route)->steps.push_back(
      {*launch, {arrays, arrays + launch->count}, works_in_place, may_copy, calls, detours});
}

void tvmops_add_fallback(RouteHandle* route, int output, Counter* calls) {
  (*route)->fallbacks.push_back({output, calls});
}

void tvmops_set_add(RouteHandle* route, const Launch* launch) { (*route)->adds.push_back(*launch); }

void tvmops_add_copy(RouteHandle* route, int array, int dtype, int rank, const int64_t* sizes,
                     const int64_t* strides) {
  (*route)->copies.emplace_back(array, NewLayout(dtype, rank, sizes, strides));
}

void tvmops_add_result(RouteHandle* route, int dtype, int rank, const int64_t* sizes,
                       const int64_t* strides) {
  (*route)->results.emplace_back(NewLayout(dtype, rank, sizes, strides));
}

void tvmops_skip_result(RouteHandle* route) { (*route)->results.emplace_back(); }

void tvmops_add_gpu(RouteHandle* route, int index, RouteHandle* own) {
  (*route)->other_gpus.emplace_back(index, *own);
}

void tvmops_set_backward(RouteHandle* route, RouteHandle* backward) {
  (*route)->backward = *backward;
}

void tvmops_set_residual(RouteHandle* route) { (*route)->has_residual = true; }

void tvmops_set_function(RouteHandle* route, PyObject* function, Mode mode, PyObject* helper) {
  FreeReleased();
  (*route)->function = Hold(function);
  (*route)->function_mode = mode;
  (*route)->helper = Hold(helper);
}

}  // extern "C"
}  // namespace tvmops
