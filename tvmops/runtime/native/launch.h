// Running a compiled kernel on raw addresses. Every framework's calls end here.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tvmops {

constexpr int kMaxOperands = 16;
constexpr int kMaxScalars = 2;
constexpr int kMaxIntegers = 48;
constexpr int kMaxRank = 5;

constexpr int kCpu = 1, kGpu = 2;  // as DLPack and MXNet both number them

struct Kernel;

// These two are mirrored in tvmops/runtime/launch.py. They spell out DLPack's types, since each
// framework brings its own version of that header.
struct Operand {
  int64_t shape[kMaxRank];
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
};

struct Launch {
  Kernel* kernel;
  int32_t device_type, device_id;
  int32_t threads;
  int32_t alignment;
  int32_t inputs;
  int32_t count;  // the inputs, then the outputs and the workspaces
  int32_t scalar_count, integer_count;
  double scalars[kMaxScalars];
  int64_t integers[kMaxIntegers];
  Operand operands[kMaxOperands];
};

inline size_t SizeInBytes(const Operand& operand) {
  size_t size = operand.bits / 8;
  for (int axis = 0; axis < operand.rank; ++axis) size *= operand.shape[axis];
  return size;
}

}  // namespace tvmops

// Returns null, or a message that lasts until this thread's next failure.
extern "C" const char* tvmops_launch(const tvmops::Launch* launch, void* const* addresses,
                                     void* stream);
