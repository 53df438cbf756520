// Repeats what the dispatcher did for an earlier call that was alike in every way that it can see.
// It decides nothing. In Python, reading a call's tensors takes longer than a small kernel runs.
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace py = pybind11;

namespace {

constexpr size_t kMostMemories = 10000;
constexpr uintptr_t kWidestAlignment = 16;

struct Kernel {
  const char* (*launch)(const void* description, void* const* addresses, void* stream);
  const void* description;
  std::vector<size_t> inputs;  // among the call's tensors
  std::vector<int64_t> sizes, strides;
  std::vector<size_t> extra_bytes;
};

// What changes a route, though it is in no argument.
struct Conditions {
  py::object read_precision, precision;
  int threads;
};

struct Memory {
  std::string key;
  py::object held;  // whatever the key and the kernel know only by address
  py::object tally, fallback;
  std::optional<Conditions> conditions;
  std::optional<Kernel> kernel;
};

struct Python {
  py::object thread, current_stream, is_capturing;
  py::object mode = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("mode"));
  py::object calls = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("calls"));
};

// Never destroyed: Python has ended by then.
Python* python;
auto& memories = *new std::unordered_map<std::string_view, std::shared_ptr<Memory>>;

class Call {
 public:
  Call(py::handle owner, py::handle arguments, py::handle options) {
    // These sets show autocast, inference mode, tracers, transforms and dispatch modes.
    const auto local = c10::impl::tls_local_dispatch_key_set();
    Put(local.included_.raw_repr(), local.excluded_.raw_repr(), c10::GradMode::is_enabled());
    Put(owner.ptr(), python->thread.attr(python->mode).ptr());
    is_plain = !at::impl::torch_function_mode_enabled() && Add(arguments.ptr()) &&
               Add(options.ptr()) && !tensors.empty();
  }

  std::string_view key() const { return {key_, size_}; }

  // The first tensor at this address, or else their number.
  size_t Find(const void* address) const {
    return std::find(addresses.begin(), addresses.end(), address) - addresses.begin();
  }

  // Nothing on another GPU than the current one, or in a capture, which has its own winners.
  std::optional<void*> Stream() const {
    const c10::Device device = tensors[0]->device();
    if (device.is_cpu()) return nullptr;
    if (c10::impl::getDeviceGuardImpl(device.type())->getDevice() != device) return std::nullopt;
    void* stream = PyLong_AsVoidPtr(python->current_stream(int{device.index()}).ptr());
    if (stream && python->is_capturing().ptr() == Py_True) return std::nullopt;
    return stream;
  }

  int Threads() const { return tensors[0]->is_cpu() ? at::get_num_threads() : 0; }

  bool is_plain;
  c10::SmallVector<const at::Tensor*, 4> tensors;
  c10::SmallVector<void*, 4> addresses;

 private:
  bool PutBytes(const void* bytes, size_t size) {
    if (size > sizeof key_ - size_) return false;
    std::memcpy(key_ + size_, bytes, size);
    size_ += size;
    return true;
  }

  template <typename... Values>
  bool Put(Values... values) {
    return (PutBytes(&values, sizeof values) && ...);
  }

  bool Add(PyObject* value) {
    if (!Put(Py_TYPE(value))) return false;
    if (THPVariable_CheckExact(value)) return AddTensor(THPVariable_Unpack(value));
    if (value == Py_None || PyBool_Check(value)) return Put(value);
    if (PyLong_CheckExact(value)) {
      int overflow;
      return Put(PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (PyTuple_Check(value) || PyList_CheckExact(value)) {
      PyObject** items = PySequence_Fast_ITEMS(value);
      const Py_ssize_t count = PySequence_Fast_GET_SIZE(value);
      return Put(count) && std::all_of(items, items + count, [&](auto item) { return Add(item); });
    }
    if (PyDict_CheckExact(value)) {
      PyObject *name, *item;
      for (Py_ssize_t position = 0; PyDict_Next(value, &position, &name, &item);) {
        if (!Add(name) || !Add(item)) return false;
      }
      return Put(PyDict_GET_SIZE(value));
    }
    if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      const Py_ssize_t length = PyUnicode_GET_LENGTH(value);
      return Put(length) && PutBytes(PyUnicode_DATA(value), length);
    }
    if (PyFloat_CheckExact(value)) return Put(PyFloat_AS_DOUBLE(value));
    return THPDtype_Check(value) && Put(value);
  }

  bool AddTensor(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kOrdinary({Key::CPU, Key::CUDA, Key::AutogradCPU,
                                             Key::ADInplaceOrView, Key::AutocastCPU,
                                             Key::AutocastCUDA});
    if (!kOrdinary.isSupersetOf(tensor.key_set())) return false;
    void* address = const_cast<void*>(tensor.const_data_ptr());
    const size_t twin = Find(address);  // inputs are found by address, so twins must stay twins
    tensors.push_back(&tensor);
    addresses.push_back(address);
    const size_t axes = tensor.dim() * sizeof(int64_t);
    return address && Put(twin, reinterpret_cast<uintptr_t>(address) % kWidestAlignment) &&
           Put(tensor.scalar_type(), tensor.device().type(), tensor.device().index()) &&
           Put(tensor.requires_grad(), axes) && PutBytes(tensor.sizes().data(), axes) &&
           PutBytes(tensor.strides().data(), axes);
  }

  char key_[1024];
  size_t size_ = 0;
};

bool Hold(const Conditions& conditions, const Call& call) {
  return conditions.threads == call.Threads() &&
         (conditions.precision.is_none() || conditions.read_precision().equal(conditions.precision));
}

// Undefined on a failure, which the dispatcher then meets and explains.
at::Tensor Run(const Kernel& kernel, const Call& call, void* stream) try {
  for (const at::Tensor* tensor : call.tensors) {
    if (tensor->_fw_grad(0).defined()) return {};
  }
  py::gil_scoped_release others_may_run;
  at::Tensor result = at::empty_strided(kernel.sizes, kernel.strides, call.tensors[0]->options());
  c10::SmallVector<void*, 12> addresses;
  for (size_t input : kernel.inputs) addresses.push_back(call.addresses[input]);
  addresses.push_back(result.mutable_data_ptr());
  c10::SmallVector<c10::DataPtr, 4> extras;
  for (size_t bytes : kernel.extra_bytes) {
    addresses.push_back(extras.emplace_back(result.storage().allocator()->allocate(bytes)).get());
  }
  return kernel.launch(kernel.description, addresses.data(), stream) ? at::Tensor() : result;
} catch (const c10::Error&) {
  return {};
}

// None if the call is new.
py::object Recall(py::handle owner, py::handle arguments, py::handle options) {
  const Call call(owner, arguments, options);
  const auto found = call.is_plain ? memories.find(call.key()) : memories.end();
  if (found == memories.end()) return py::none();
  const std::shared_ptr<Memory> memory = found->second;

  at::Tensor computed;
  if (memory->conditions) {
    const std::optional<void*> stream = call.Stream();
    if (!stream || !Hold(*memory->conditions, call)) return py::none();
    if (memory->kernel) computed = Run(*memory->kernel, call, *stream);
    if (memory->kernel && !computed.defined()) return py::none();
  }
  memory->tally.attr(python->calls) = memory->tally.attr(python->calls).cast<int64_t>() + 1;
  PyObject* keywords = PyDict_CheckExact(options.ptr()) ? options.ptr() : nullptr;
  PyObject* result = memory->kernel
                         ? THPVariable_Wrap(computed)
                         : PyObject_Call(memory->fallback.ptr(), arguments.ptr(), keywords);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// pybind11's own way in would take as long as all the rest.
PyObject* RecallQuickly(PyObject*, PyObject* const* given, Py_ssize_t) try {
  return Recall(given[0], given[1], given[2]).release().ptr();
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
} catch (const c10::Error&) {
  Py_RETURN_NONE;
}

PyMethodDef quick_functions[] = {
    {"recall", reinterpret_cast<PyCFunction>(RecallQuickly), METH_FASTCALL, nullptr}, {}};

// Nothing if the kernel read a copy of an argument.
std::optional<Kernel> KernelOf(py::handle lesson, const Call& call) {
  const at::Tensor result = THPVariable_Unpack(lesson.attr("result").ptr());
  Kernel kernel{
      reinterpret_cast<decltype(Kernel::launch)>(lesson.attr("function").cast<uintptr_t>()),
      reinterpret_cast<void*>(lesson.attr("description").cast<uintptr_t>()),
      {},
      result.sizes().vec(),
      result.strides().vec(),
      lesson.attr("extra_bytes").cast<std::vector<size_t>>()};
  for (const uintptr_t address : lesson.attr("addresses").cast<std::vector<uintptr_t>>()) {
    kernel.inputs.push_back(call.Find(reinterpret_cast<void*>(address)));
    if (kernel.inputs.back() == call.tensors.size()) return std::nullopt;
  }
  return kernel;
}

// `lesson` is a `Lesson` of torch_recall.py.
void Learn(py::handle owner, py::handle arguments, py::handle options, py::handle lesson) try {
  const Call call(owner, arguments, options);
  if (!call.is_plain || !call.Stream()) return;
  auto memory = std::make_shared<Memory>(
      Memory{std::string(call.key()),
             py::make_tuple(owner, python->thread.attr(python->mode), lesson.attr("launch")),
             lesson.attr("tally"), lesson.attr("fallback")});
  if (lesson.attr("is_conditional").cast<bool>()) {
    const py::object read = lesson.attr("read_precision");
    memory->conditions = Conditions{read, read.is_none() ? read : read(), call.Threads()};
  }
  if (memory->fallback.is_none() && !(memory->kernel = KernelOf(lesson, call))) return;
  if (memories.size() >= kMostMemories) memories.clear();
  memories.erase(memory->key);  // the table's key lives in the memory
  memories.emplace(memory->key, memory);
} catch (const c10::Error&) {  // a tensor without memory teaches nothing
}

}  // namespace

PYBIND11_MODULE(torch_recall, module) {
  module.def("start", [](py::object thread, py::object current_stream, py::object is_capturing) {
    python = new Python{thread, current_stream, is_capturing};
  });
  PyModule_AddFunctions(module.ptr(), quick_functions);
  module.def("learn", Learn);
  module.def("forget", [] { memories.clear(); });
}
