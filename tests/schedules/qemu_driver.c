// Calls one kernel. Its arguments come on stdin, as qemu.py writes them, and its tensors go to stdout.
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

typedef struct {
  void* barrier;
  int32_t size;
} TaskGroup;

int __tvm_ffi_main(void*, TVMFFIAny* arguments, int count, TVMFFIAny* result);
extern __attribute__((weak)) void *__TVMBackendAllocWorkspace, *__TVMBackendFreeWorkspace,
    *__TVMBackendParallelLaunch;

enum { kThreads = 3, kMostArguments = 64 };

static void* Allocate(int type, int device, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, bytes / 64 * 64 + 64);
}
static int Free(int type, int device, void* memory) { return free(memory), 0; }

static int RunInTurn(int (*task)(int, TaskGroup*, void*), void* closure, int count) {
  TaskGroup group = {NULL, kThreads};
  int failed = 0;
  for (int id = 0; id < kThreads; ++id) failed |= task(id, &group, closure);
  return failed;
}

int64_t tvmops_limit_tasks(int64_t useful) { return kThreads; }

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  for (int i = 0; i < count; ++i) fputs(parts[i], stderr);
}

static void* Read(size_t bytes) {
  void* data = Allocate(0, 0, bytes, 0, 0);
  if (fread(data, 1, bytes, stdin) != bytes) abort();
  return data;
}
static int64_t Word() { return *(int64_t*)Read(8); }

int main() {
  if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = Allocate;
  if (&__TVMBackendFreeWorkspace) __TVMBackendFreeWorkspace = Free;
  if (&__TVMBackendParallelLaunch) __TVMBackendParallelLaunch = RunInTurn;
  static TVMFFIAny arguments[kMostArguments], result;
  static DLTensor tensors[kMostArguments];
  int64_t bytes[kMostArguments];
  int count = 0;
  const int tensor_count = Word();
  for (; count < tensor_count; ++count) {
    DLTensor* tensor = &tensors[count];
    tensor->device.device_type = kDLCPU;
    tensor->dtype.code = Word(), tensor->dtype.bits = Word(), tensor->dtype.lanes = 1;
    tensor->ndim = Word(), tensor->shape = Read(8 * tensor->ndim);
    bytes[count] = Word(), tensor->data = Read(bytes[count]);
    arguments[count].type_index = kTVMFFIDLTensorPtr, arguments[count].v_ptr = tensor;
  }
  const int types[] = {kTVMFFIFloat, kTVMFFIInt};
  for (int kind = 0; kind < 2; ++kind) {
    for (int left = Word(); left--; ++count) {
      arguments[count].type_index = types[kind], arguments[count].v_int64 = Word();
    }
  }
  if (__tvm_ffi_main(NULL, arguments, count, &result)) return 1;
  for (int i = 0; i < tensor_count; ++i) fwrite(tensors[i].data, 1, bytes[i], stdout);
}
