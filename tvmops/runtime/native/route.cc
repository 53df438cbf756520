// Running a route's kernels. An array that a kernel cannot use in place goes through scratch.
#include "route.h"

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>
#include <string>

namespace tvmops {
namespace {

constexpr size_t kScratchAlignment = 256;

size_t RoundUp(size_t bytes) { return (bytes + kScratchAlignment - 1) & -kScratchAlignment; }

bool IsAligned(const void* data, const Launch& launch) {
  return reinterpret_cast<uintptr_t>(data) % launch.alignment == 0;
}

bool Overlap(const Array& a, const Array& b) {
  const auto *first = static_cast<char*>(a.data), *second = static_cast<char*>(b.data);
  return first < second + b.bytes && second < first + a.bytes;
}

// Null if the route has none for the operand's dtype.
const Launch* AddFor(const Route& route, const Operand& operand) {
  for (const Launch& add : route.adds) {
    if (add.operands[0].code == operand.code && add.operands[0].bits == operand.bits) return &add;
  }
  return nullptr;
}

// Which of a step's operands lie in scratch memory, and where.
struct Staging {
  Staging(const Route& route, const Step& step, const Array* arrays) {
    const Launch& launch = step.launch;
    for (int i = 0; i < launch.count; ++i) {
      const Array* array = step.arrays[i] == kScratch ? nullptr : &arrays[step.arrays[i]];
      const bool is_output = i >= launch.inputs;
      if (array && is_output && array->write == Write::kNever) array = nullptr;
      given[i] = array;
      is_wanted |= array && is_output;
      const bool adds = array && is_output && array->write == Write::kAdd;
      is_staged[i] = !array || adds || !IsAligned(array->data, launch) ||
                     (is_output && Clobbers(step, i));
      lacks_add |= adds && !AddFor(route, launch.operands[i]);
      copies |= array && is_staged[i];
      offsets[i] = bytes;
      const size_t size = array ? array->bytes : SizeInBytes(launch.operands[i]);
      // A sum needs room for an aligned copy of what it adds to.
      if (is_staged[i]) bytes += RoundUp(size + 1) * (adds ? 2 : 1);
    }
  }

  bool Clobbers(const Step& step, int output) const {
    const Array& written = *given[output];
    for (int i = 0; i < step.launch.inputs; ++i) {
      if (is_staged[i] || given[i] == &written || !Overlap(*given[i], written)) continue;
      const bool is_same = given[i]->data == written.data && given[i]->bytes == written.bytes;
      if (!(is_same && step.works_in_place && output == step.launch.inputs)) return true;
    }
    return false;
  }

  const Array* given[kMaxOperands];
  bool is_staged[kMaxOperands];
  size_t offsets[kMaxOperands], bytes = 0;
  bool is_wanted = false, copies = false, lacks_add = false;
};

void Copy(void* target, const void* source, size_t bytes, const Launch& launch, void* stream) {
  if (launch.device_type == kCpu) {
    std::memcpy(target, source, bytes);
    return;
  }
  constexpr int kDeviceToDevice = 3;
  static const auto copy = reinterpret_cast<int (*)(void*, const void*, size_t, int, void*)>(
      dlsym(dlopen("libcudart.so.13", RTLD_LAZY), "cudaMemcpyAsync"));
  if (int status = copy(target, source, bytes, kDeviceToDevice, stream)) {
    throw std::runtime_error("cudaMemcpyAsync failed: CUDA error " + std::to_string(status));
  }
}

void Start(const Launch& launch, void* const* addresses, const Execution& where) {
  if (launch.device_type == kGpu && launch.device_id != where.device_id) {
    Launch moved = launch;  // equal GPUs share a route
    moved.device_id = where.device_id;
    return Start(moved, addresses, where);
  }
  if (const char* error = tvmops_launch(&launch, addresses, where.stream)) {
    throw std::runtime_error(error);
  }
}

// `term` is followed by as much free memory.
void Accumulate(Launch add, const Array& target, char* term, const Execution& where) {
  for (int i = 0; i < add.count; ++i) {
    add.operands[i].shape[0] = target.bytes * 8 / add.operands[i].bits;
  }
  void* sum = IsAligned(target.data, add) ? target.data : term + RoundUp(target.bytes);
  if (sum != target.data) Copy(sum, target.data, target.bytes, add, where.stream);
  void* const addresses[] = {sum, term, sum};
  Start(add, addresses, where);
  if (sum != target.data) Copy(target.data, sum, target.bytes, add, where.stream);
}

}  // namespace

bool is_timing = false;

bool Execution::CanRun(const Route& route) const {
  for (const Step& step : route.steps) {
    const Staging staging(route, step, arrays);
    if (!staging.is_wanted) continue;
    if (staging.bytes && !scratch) return false;
    if ((staging.copies && !step.may_copy) || staging.lacks_add) return false;
  }
  return true;
}

void Execution::Run(const Route& route, const Step& step) const {
  const Launch& launch = step.launch;
  const Staging staging(route, step, arrays);
  if (!staging.is_wanted) return;
  const Stopwatch stopwatch(step);
  if (staging.lacks_add) throw std::runtime_error("tvmops cannot add to a gradient of this dtype");
  const void* memory = staging.bytes ? scratch(staging.bytes + kScratchAlignment) : nullptr;
  char* const base = reinterpret_cast<char*>(RoundUp(reinterpret_cast<uintptr_t>(memory)));

  void* addresses[kMaxOperands];
  for (int i = 0; i < launch.count; ++i) {
    const Array* array = staging.given[i];
    addresses[i] = staging.is_staged[i] ? base + staging.offsets[i] : array->data;
    if (array && staging.is_staged[i] && i < launch.inputs) {
      Copy(addresses[i], array->data, array->bytes, launch, stream);
    }
  }
  Start(launch, addresses, *this);
  for (int i = launch.inputs; i < launch.count; ++i) {
    const Array* array = staging.given[i];
    if (!array || !staging.is_staged[i]) continue;
    if (array->write == Write::kAdd) {
      Accumulate(*AddFor(route, launch.operands[i]), *array, base + staging.offsets[i], *this);
    } else {
      Copy(array->data, addresses[i], array->bytes, launch, stream);
    }
  }
  Count(step.calls);
}

void Execution::Run(const Route& route) const {
  for (const Step& step : route.steps) Run(route, step);
}

bool IsCapturing(void* stream) {
  if (!stream) return false;  // the default stream is never captured
  static const auto ask = reinterpret_cast<int (*)(void*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuStreamIsCapturing"));
  int status = 0;
  return ask && !ask(stream, &status) && status;
}

}  // namespace tvmops
