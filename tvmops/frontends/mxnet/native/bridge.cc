// Queues jobs in MXNet's engine, which orders them among MXNet's own operators.
//
// It needs none of MXNet's headers, so the tvmops functions keep their kernels where the hook
// cannot be built.
#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch.h"

namespace tvmops {

using Handle = void*;  // NDArrayHandle

struct Context {
  int32_t device_type, device_id;
};

// How mxnet::RunContext and mshadow::Stream<gpu> begin, in 1.9, 2.0 and the smolix fork.
struct RunContext {
  Context context;
  struct {
    void* cuda_stream;
  }* stream;
};

// An mxnet::NDArray as a C++ return value. Only its address matters.
struct ReturnedArray {
  ReturnedArray(const ReturnedArray&) = delete;
  ~ReturnedArray() {}
};

// MXNet's entry points. Mirrored in engine.py.
struct Engine {
  int (*push)(void (*run)(RunContext*, void*), void* job, void (*discard)(void*), const Context*,
              Handle* reads, int read_count, Handle* writes, int write_count, const void* property,
              int priority, const char* name);
  int (*share)(Handle, Handle*);
  int (*create_empty)(Handle*);
  int (*release)(Handle);
  int (*to_dlpack)(Handle, DLManagedTensor**);
  const char* (*last_error)();
  ReturnedArray (*in_plain_layout)(Handle);  // these two are null without oneDNN
  void (*forget_layout)(Handle);
};

namespace {

template <typename... Arguments>
void CallDriver(const char* name, Arguments... arguments) {
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (int status = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...)) {
    throw std::runtime_error(std::string(name) + " failed: CUDA error " + std::to_string(status));
  }
}

// Equal for views of one array, which the engine orders as one variable.
void* StorageOf(Handle array) { return *static_cast<void**>(array); }

class Job {
 public:
  Job(const Engine& engine, const Launch& launch) : engine_(engine), launch_(launch) {}

  ~Job() {
    for (Handle array : arrays_) engine_.release(array);
  }

  // Python may drop its arrays before the engine gets to the job.
  void Hold(Handle array) {
    Handle shared;
    Check(engine_.share(array, &shared));
    arrays_.push_back(shared);
  }

  void Run(const RunContext& run) {
    void* addresses[kMaxOperands];
    const bool on_gpu = launch_.device_type == kGpu;
    for (int i = 0; i < launch_.count; ++i) {
      addresses[i] = AddressOf(on_gpu ? arrays_[i] : WithoutOneDnnLayout(i));
    }
    if (on_gpu) {
      RunOnGpu(addresses, run.stream->cuda_stream);
    } else {
      RunKernel(addresses, nullptr);
    }
  }

  void Check(int status) const {
    if (status) throw std::runtime_error(engine_.last_error());
  }

 private:
  // Convolutions leave their outputs and weights in oneDNN's blocked layouts.
  Handle WithoutOneDnnLayout(int i) {
    if (!engine_.in_plain_layout) return arrays_[i];
    if (i >= launch_.inputs) {
      engine_.forget_layout(arrays_[i]);
      return arrays_[i];
    }
    Handle plain;  // an empty NDArray owns nothing, so another can be built over it
    Check(engine_.create_empty(&plain));
    arrays_.push_back(plain);
    return new (plain) ReturnedArray(engine_.in_plain_layout(arrays_[i]));
  }

  void* AddressOf(Handle array) const {
    DLManagedTensor* tensor;
    Check(engine_.to_dlpack(array, &tensor));
    void* address = static_cast<char*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset;
    tensor->deleter(tensor);
    return address;
  }

  void RunKernel(void* const* addresses, void* stream) const {
    if (const char* error = tvmops_launch(&launch_, addresses, stream)) {
      throw std::runtime_error(error);
    }
  }

  // An array has no address until the engine runs, which is too late to fall back. The rare
  // slice that begins off the kernel's alignment goes through a copy.
  void RunOnGpu(void* const* addresses, void* stream) const {
    void* aligned[kMaxOperands];
    for (int i = 0; i < launch_.count; ++i) {
      aligned[i] = addresses[i];
      if (reinterpret_cast<uintptr_t>(addresses[i]) % launch_.alignment == 0) continue;
      const size_t size = SizeInBytes(launch_.operands[i]);
      CallDriver("cuMemAllocAsync", &aligned[i], size, stream);
      if (i < launch_.inputs) CallDriver("cuMemcpyAsync", aligned[i], addresses[i], size, stream);
    }
    RunKernel(aligned, stream);
    for (int i = 0; i < launch_.count; ++i) {
      if (aligned[i] == addresses[i]) continue;
      const size_t size = SizeInBytes(launch_.operands[i]);
      if (i >= launch_.inputs) CallDriver("cuMemcpyAsync", addresses[i], aligned[i], size, stream);
      CallDriver("cuMemFreeAsync", aligned[i], stream);
    }
    // As after any eager operator: the engine takes a job's return to mean that it is complete.
    CallDriver("cuStreamSynchronize", stream);
  }

  const Engine engine_;
  const Launch launch_;
  std::vector<Handle> arrays_;
};

std::timed_mutex pause_mutex;
std::chrono::system_clock::time_point pause_deadline;  // in case the caller waits for the engine

}  // namespace
}  // namespace tvmops

using namespace tvmops;

// Keeps the device's workers idle, so that timing can leave out how long calls take to queue.
extern "C" [[gnu::visibility("default")]] int tvmops_mxnet_pause(const Engine* engine,
                                                                 const Context* context,
                                                                 int workers) {
  pause_mutex.lock();
  pause_deadline = std::chrono::system_clock::now() + std::chrono::seconds(1);
  auto idle = [](RunContext*, void*) {
    std::unique_lock until_resumed(pause_mutex, pause_deadline);
  };
  int status = 0;
  for (int i = 0; i < workers && !status; ++i) {
    status =
        engine->push(idle, nullptr, nullptr, context, nullptr, 0, nullptr, 0, nullptr, 0, "idle");
  }
  return status;
}

extern "C" [[gnu::visibility("default")]] void tvmops_mxnet_resume() { pause_mutex.unlock(); }

// A job's failure is thrown into the engine, which raises it where the result is awaited.
extern "C" [[gnu::visibility("default")]] const char* tvmops_mxnet_push(const Engine* engine,
                                                                        const Launch* launch,
                                                                        Handle* arrays) try {
  auto job = std::make_unique<Job>(*engine, *launch);
  for (int i = 0; i < launch->count; ++i) job->Hold(arrays[i]);
  const Context context{launch->device_type, launch->device_id};
  auto run = [](RunContext* run, void* job) { static_cast<Job*>(job)->Run(*run); };
  auto discard = [](void* job) { delete static_cast<Job*>(job); };
  // A job that both reads and writes a variable would wait for itself.
  std::vector<Handle> reads;
  for (int i = 0; i < launch->inputs; ++i) {
    if (StorageOf(arrays[i]) != StorageOf(arrays[launch->inputs])) reads.push_back(arrays[i]);
  }
  int status = engine->push(run, job.release(), discard, &context, reads.data(), reads.size(),
                            arrays + launch->inputs, launch->count - launch->inputs, nullptr, 0,
                            "tvmops");
  return status ? engine->last_error() : nullptr;
} catch (const std::runtime_error&) {
  return engine->last_error();
}
