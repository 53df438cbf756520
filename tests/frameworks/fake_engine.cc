// The part of MXNet's C interface that the bridge uses, over an engine that works as MXNet's does
// on a GPU: two native threads, each with its own stream.
//
// The streams are non-blocking, and each job comes after a slow producer of its inputs, which also
// poisons its output and workspace. A kernel on any other stream therefore gives a wrong result.
#include <dlfcn.h>
#include <dlpack/dlpack.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <vector>

namespace {

struct Array {
  void* data;
  size_t size;
  void* source;  // what the producer will write; null for an output or a workspace
};

struct RunContext {
  int device_type, device_id;
  void** stream;
};

struct Job {
  void (*run)(RunContext*, void*);
  void* argument;
  void (*discard)(void*);
  std::vector<Array> arrays;
};

std::vector<Job> jobs;
std::atomic<int> shared_arrays{0}, faults{0};

template <typename... Arguments>
int Driver(const char* name, Arguments... arguments) {
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...);
}

void Work(size_t first, bool hides_stream) {
  void *context, *stream, *no_stream = nullptr;
  const unsigned kNonBlocking = 1;
  faults += Driver("cuDevicePrimaryCtxRetain", &context, 0) || Driver("cuCtxSetCurrent", context) ||
            Driver("cuStreamCreate", &stream, kNonBlocking);
  for (size_t i = first; i < jobs.size(); i += 2) {
    Job& job = jobs[i];
    Driver("cuLaunchHostFunc", stream, +[](void*) { usleep(100000); }, nullptr);
    for (Array& array : job.arrays) {
      faults += array.source ? Driver("cuMemcpyAsync", array.data, array.source, array.size, stream)
                             : Driver("cuMemsetD8Async", array.data, 0xFF, array.size, stream);
    }
    RunContext run{kDLCUDA, 0, hides_stream ? &no_stream : &stream};
    try {
      job.run(&run, job.argument);
    } catch (const std::exception&) {
      ++faults;
    }
    // MXNet 1.9 lets a job's readers start as soon as it returns.
    if (!hides_stream) faults += Driver("cuStreamQuery", stream) != 0;
    job.discard(job.argument);
  }
  faults += Driver("cuStreamSynchronize", stream) || Driver("cuStreamDestroy_v2", stream);
}

}  // namespace

extern "C" {

// Runs the queued jobs. Returns the number of faults, counting arrays that were never released.
int RunJobs(int hides_stream) {
  std::thread even(Work, 0, hides_stream), odd(Work, 1, hides_stream);
  even.join();
  odd.join();
  jobs.clear();
  return faults.exchange(0) + shared_arrays;
}

int MXEnginePushSyncND(void (*run)(RunContext*, void*), void* argument, void (*discard)(void*),
                       const int* context, Array** reads, int read_count, Array** writes,
                       int write_count, const void*, int, const char*) {
  Job job{run, argument, discard, {}};
  faults += context[0] != kDLCUDA || context[1] != 0;
  for (int i = 0; i < read_count; ++i) {
    faults += !reads[i]->source;
    job.arrays.push_back(*reads[i]);
  }
  for (int i = 0; i < write_count; ++i) {
    faults += !!writes[i]->source;
    job.arrays.push_back(*writes[i]);
  }
  jobs.push_back(job);
  return 0;
}

int MXShallowCopyNDArray(Array* array, Array** copy) {
  ++shared_arrays;
  *copy = new Array(*array);
  return 0;
}

int MXNDArrayFree(Array* array) {
  --shared_arrays;
  delete array;
  return 0;
}

int MXNDArrayToDLPack(Array* array, DLManagedTensor** tensor) {
  *tensor = new DLManagedTensor{{array->data}, nullptr, [](DLManagedTensor* self) { delete self; }};
  return 0;
}

int MXNDArrayCreateNone(Array**) { std::abort(); }  // only CPU jobs need it

const char* MXGetLastError() { return "the fake engine failed"; }
}
