// Loads kernels through TVM's C interface and runs them on a given stream or OpenMP team.
#include "launch.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

extern "C" {
int TVMFFIEnvSetStream(int32_t device_type, int32_t device_id, void* stream, void** previous);
#pragma weak omp_pause_resource_all
}

namespace tvmops {

struct Kernel {
  TVMFFIObjectHandle function;
  std::mutex first_launch;
  std::atomic<uint64_t> ready_devices{0};
};

namespace {

// Each thread begins with its own run of small tasks, whose memory its cache may still hold. It
// then takes those that others have left, so that a slow or shared core holds nobody up.
constexpr int kTasksPerThread = 64;

thread_local int team_size = 1;
thread_local int task_count = 1;
thread_local bool has_team = false;

struct TaskGroup {  // TVMParallelGroupEnv
  void* barrier;
  int32_t size;
};

struct alignas(64) TaskCounter {
  std::atomic<int> taken{0};
};

// Stands in for TVM's thread pool, which ignores taskset, hangs after a fork and competes with
// the framework's threads. OpenMP's threads are the framework's own.
int ParallelLaunch(int (*task)(int, TaskGroup*, void*), void* closure, int) {
  if (task_count == 1) {
    TaskGroup alone{nullptr, 1};
    return task(0, &alone, closure);
  }
  has_team = true;
  int failed = 0;
  TaskGroup group{nullptr, task_count};
  const int threads = team_size;
  std::vector<TaskCounter> counters(threads);
#pragma omp parallel num_threads(threads) reduction(| : failed)
  for (int turn = 0; turn < threads; ++turn) {
    const int owner = (omp_get_thread_num() + turn) % threads;
    const int first = owner * group.size / threads, end = (owner + 1) * group.size / threads;
    for (int id; (id = first + counters[owner].taken++) < end;) failed |= task(id, &group, closure);
  }
  return failed;
}

// A forked child would wait forever for its parent's team, even in the framework's own operators.
void DisbandTeam() {
  if (has_team && omp_pause_resource_all) omp_pause_resource_all(omp_pause_soft);
  has_team = false;
}
const int kDisbandsBeforeFork = pthread_atfork(DisbandTeam, nullptr, nullptr);

// A large new array has no pages yet, and faulting small ones in takes longer than filling them.
// NumPy gives its own arrays the same advice, from the same size on.
void AskForHugePages(void* array, size_t size) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (size < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(array);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + size) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

const char* TakeError() {
  thread_local std::string message;
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return "a kernel's thread could not allocate its memory";
  const TVMFFIByteArray& text = TVMFFIErrorGetCellPtr(error)->message;
  message.assign(text.data, text.size);
  TVMFFIObjectDecRef(error);
  return message.c_str();
}

TVMFFIAny Argument(int32_t type, const void* value) {
  TVMFFIAny argument{};
  argument.type_index = type;
  argument.v_ptr = const_cast<void*>(value);
  return argument;
}

int CallGlobal(const char* name, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  TVMFFIByteArray key{name, std::strlen(name)};
  TVMFFIObjectHandle function;
  return TVMFFIFunctionGetGlobal(&key, &function) ||
         TVMFFIFunctionCall(function, arguments, count, result);
}

int Call(const Launch& launch, void* const* addresses) {
  const DLDevice device{static_cast<DLDeviceType>(launch.device_type), launch.device_id};
  DLTensor tensors[kMaxOperands];
  TVMFFIAny arguments[kMaxOperands + kMaxScalars + kMaxIntegers], result{};
  for (int i = 0; i < launch.count; ++i) {
    const Operand& operand = launch.operands[i];
    auto* shape = const_cast<int64_t*>(operand.shape);
    const DLDataType dtype{operand.code, operand.bits, operand.lanes};
    tensors[i] = {addresses[i], device, operand.rank, dtype, shape, nullptr, 0};
    arguments[i] = Argument(kTVMFFIDLTensorPtr, &tensors[i]);
  }
  int count = launch.count;
  for (int i = 0; i < launch.scalar_count; ++i) {
    arguments[count] = Argument(kTVMFFIFloat, nullptr);
    arguments[count++].v_float64 = launch.scalars[i];
  }
  for (int i = 0; i < launch.integer_count; ++i) {
    arguments[count] = Argument(kTVMFFIInt, nullptr);
    arguments[count++].v_int64 = launch.integers[i];
  }
  return TVMFFIFunctionCall(launch.kernel->function, arguments, count, &result);
}

// TVM publishes a device's function before it raises the function's shared-memory limit, so a
// second thread must not launch it until the first launch is over.
int CallOnGpu(const Launch& launch, void* const* addresses) {
  Kernel& kernel = *launch.kernel;
  const uint64_t device = uint64_t{1} << launch.device_id;
  if (kernel.ready_devices & device) return Call(launch, addresses);
  std::lock_guard<std::mutex> lock(kernel.first_launch);
  int status = Call(launch, addresses);
  kernel.ready_devices |= device;
  return status;
}

}  // namespace
}  // namespace tvmops

using namespace tvmops;

// Kernels stay loaded for the life of the process: an engine may hold launches at any time.
extern "C" const char* tvmops_load(const char* path, Kernel** kernel) {
  TVMFFIAny file = Argument(kTVMFFIRawStr, path), module{}, function{};
  if (CallGlobal("ffi.ModuleLoadFromFile", &file, 1, &module)) return TakeError();
  TVMFFIAny query[] = {module, Argument(kTVMFFIRawStr, "main"), Argument(kTVMFFIBool, nullptr)};
  if (CallGlobal("ffi.ModuleGetFunction", query, 3, &function)) return TakeError();
  if (void* slot = dlsym(dlopen(path, RTLD_LAZY), "__TVMBackendParallelLaunch")) {
    *static_cast<decltype(&ParallelLaunch)*>(slot) = ParallelLaunch;
  }
  *kernel = new Kernel{function.v_ptr};
  return nullptr;
}

extern "C" const char* tvmops_launch(const Launch* launch, void* const* addresses, void* stream) {
  if (launch->device_type == kCpu) {
    team_size = launch->threads;
    task_count = team_size == 1 ? 1 : team_size * kTasksPerThread;
    for (int i = launch->inputs; i < launch->count; ++i) {
      AskForHugePages(addresses[i], SizeInBytes(launch->operands[i]));
    }
    return Call(*launch, addresses) ? TakeError() : nullptr;
  }
  void* previous;
  TVMFFIEnvSetStream(kDLCUDA, launch->device_id, stream, &previous);
  const char* error = CallOnGpu(*launch, addresses) ? TakeError() : nullptr;
  TVMFFIEnvSetStream(kDLCUDA, launch->device_id, previous, nullptr);
  return error;
}

// A CPU kernel says that more than `useful` tasks would not pay, and learns how many threads run
// them. The team is whole or absent, because OpenMP ends the threads that a smaller one omits.
extern "C" int64_t tvmops_limit_tasks(int64_t useful) {
  task_count = std::clamp<int64_t>(useful, 1, task_count);
  return std::min(task_count, team_size);
}
