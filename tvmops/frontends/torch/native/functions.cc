// The tvmops functions on PyTorch's tensors.
#include "functions.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SequenceNumber.h>

#include "backward.h"
#include "tensors.h"

// From ATen/autocast_mode.h, which includes every operator and takes seconds to compile.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}

// From torch/csrc/autograd/python_variable.h, which needs Python's headers.
extern PyObject *THPVariableClass, *ParameterClass;

namespace tvmops {
namespace {

// The nodes that this thread has made since `first`.
void PinMode(torch::autograd::Node* node, uint64_t first, Mode mode) {
  if (!node || node->sequence_nr() < first || node->sequence_nr() >= at::sequence_number::peek()) {
    return;
  }
  node->add_pre_hook(std::make_unique<PinnedMode>(mode));
  for (const auto& edge : node->next_edges()) PinMode(edge.function.get(), first, mode);
}

class Call {
 public:
  explicit Call(PyObject* arrays) : arrays_(arrays), count_(PyTuple_Size(arrays)) {}

  bool Describe(Key* key) const {
    if (at::impl::torch_function_mode_enabled()) return false;
    // These sets show autocast, inference mode, tracers, transforms and dispatch modes.
    const auto local = c10::impl::tls_local_dispatch_key_set();
    key->Put(local.included_.raw_repr(), local.excluded_.raw_repr(), c10::GradMode::is_enabled());
    for (ssize_t i = 0; i < count_; ++i) {
      PyObject* array = PyTuple_GetItem(arrays_, i);
      const auto* type = reinterpret_cast<PyObject*>(array->type);
      if (type != THPVariableClass && type != ParameterClass) return false;
      const at::Tensor& tensor = Unwrap(array);
      if (!IsOrdinary(tensor) || tensor._fw_grad(0).defined()) return false;
      if (i == 0) PutConditions(key, tensor.device());
      key->Put(tensor.requires_grad(), reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16);
      PutTensor(key, tensor);
    }
    if (local.excluded_.has_all(c10::autocast_dispatch_keyset)) return true;
    key->Put(at::autocast::get_autocast_dtype(c10::kCPU),
             at::autocast::get_autocast_dtype(c10::kCUDA));
    return true;
  }

  PyObject* Run(const RoutePointer& route) const {
    if (!route->steps.empty()) {
      const Tensors results = Launch(route);
      auto wrapped = [&](size_t i) { return THPVariable_Wrap(results[i]); };
      return results.size() == 1 ? wrapped(0) : NewTuple(results.size(), wrapped);
    }
    // In any other mode, the hooks time what the function calls.
    const bool is_timed = is_timing && route->function_mode == kBypass;
    const Stopwatch stopwatch(*route, is_timed && Unwrap(PyTuple_GetItem(arrays_, 0)).is_cpu());
    if (route->function_mode <= kNoMode) return CallFunction(*route, arrays_);
    const uint64_t first = at::sequence_number::peek();
    PyObject* result = CallFunction(*route, arrays_);
    if (result) PinMode(Unwrap(result).grad_fn().get(), first, route->function_mode);
    return result;
  }

  static void Raise(const std::exception& error) {
    if (PyErr_Occurred()) return;  // in a hook on saved tensors, which is how checkpoints stop early
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    const bool is_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error);
    PyErr_SetString(is_memory ? out_of_memory : PyExc_RuntimeError,
                    own ? own->what_without_backtrace() : error.what());
  }

  static inline PyObject* out_of_memory;

 private:
  Tensors Launch(const RoutePointer& route) const {
    Tensors tensors;
    for (ssize_t i = 0; i < count_; ++i) tensors.push_back(Unwrap(PyTuple_GetItem(arrays_, i)));
    WithoutGil others_may_run;
    RunKernels(*route, &tensors, tensors[0].device());
    if (!route->backward) return Tensors(tensors.begin() + count_, tensors.end());
    KernelBackward::Record(route, tensors);
    return {tensors[count_]};
  }

  PyObject* const arrays_;
  const ssize_t count_;
};

}  // namespace
}  // namespace tvmops

extern "C" [[gnu::visibility("default")]] PyObject* tvmops_functions(PyObject* out_of_memory) {
  tvmops::Call::out_of_memory = out_of_memory;
  return tvmops::Functions<tvmops::Call>::Export();
}
