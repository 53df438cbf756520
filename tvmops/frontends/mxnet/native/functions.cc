// The tvmops functions on MXNet's arrays: one operator of ours, and its gradient, run any route.
//
// A route's helper is `wrap(handle)`, which makes the Python array of a result. A backward
// route's function is `write` of gradients.py, for a user's gradient.
#include "fused.h"

#include <mxnet/imperative.h>

#include <numeric>

#include "functions.h"

namespace tvmops {
namespace {

using mxnet::NDArray;

// Set by hook.py.
struct Interface {
  int (*create)(const int64_t* shape, int rank, int device_type, int device_id, int is_delayed,
                int dtype, NDArrayHandle*);
  int (*is_tracing)(int*);  // null in 1.9
  _typeobject* array_type;
  PyObject* modules;
  PyObject* amp_module;  // its name
} interface;

const Op *forward_op, *backward_op, *user_gradient_op;

void RunUserGradient(const NodeAttrs& attrs, const OpContext&, const std::vector<NDArray>& inputs,
                     const std::vector<OpReqType>& requests, const std::vector<NDArray>& outputs) {
  WithGil gil;
  auto handles = [&](const std::vector<NDArray>& arrays, std::optional<Write> only) {
    return NewTuple(arrays.size(), [&](size_t i) {
      NDArrayHandle handle = nullptr;
      if (!only || WriteFor(requests[i]) == only) {
        MXNDArrayDetach(const_cast<NDArray*>(&arrays[i]), &handle);
      }
      return PyLong_FromVoidPtr(handle);
    });
  };
  PyObject* const groups[] = {handles(inputs, {}), handles(outputs, Write::kOverwrite),
                              handles(outputs, Write::kAdd)};
  const Owned arguments = Own(NewTuple(std::size(groups), [&](size_t i) { return groups[i]; }));
  AsMxnetError([&] { CallOrThrow(NodeOf(attrs).route->function, arguments); });
}

nnvm::NodeEntry Apply(const char* op, const nnvm::ObjectPtr& forward,
                      std::vector<nnvm::NodeEntry> inputs) {
  const nnvm::ObjectPtr node = nnvm::Node::Create();
  node->attrs.op = Op::Get(op);
  node->attrs.name = forward->attrs.name + op;
  node->inputs = std::move(inputs);
  return {node, 0, 0};
}

// The backward route's arrays are the call's, its results, then dy.
std::vector<nnvm::NodeEntry> Gradient(const nnvm::ObjectPtr& forward,
                                      const std::vector<nnvm::NodeEntry>& heads) {
  const Node& own = NodeOf(forward->attrs);
  const int arrays = own.inputs.size(), dy = arrays + own.route->results.size();
  // An executor derives a backward graph even for inference, and never runs it.
  if (!own.route->backward) return std::vector<nnvm::NodeEntry>(arrays, heads[0]);
  Node node{own.route->backward, {}, dy + 1};
  const int computed = node.route->results.size();
  const bool has_residual = own.route->has_residual;
  const nnvm::NodeEntry head =
      has_residual ? Apply("_backward_relu", forward, {heads[0], {forward, 0, 0}}) : heads[0];
  const nnvm::ObjectPtr backward = nnvm::Node::Create();
  for (int i = 0; i <= dy; ++i) {
    if (!Needs(*node.route, i, dy)) continue;
    node.inputs.push_back(i);
    backward->inputs.push_back(i == dy       ? head
                               : i < arrays ? forward->inputs[i]
                                             : nnvm::NodeEntry(forward, i - arrays, 0));
  }
  backward->attrs.op = node.route->function ? user_gradient_op : backward_op;
  backward->attrs.name = forward->attrs.name + "_backward";
  backward->attrs.parsed = std::move(node);
  backward->control_deps.push_back(forward);
  std::vector<nnvm::NodeEntry> gradients;
  for (int i = 0; i < computed; ++i) gradients.emplace_back(backward, i, 0);
  for (int i = computed; i < arrays; ++i) {
    gradients.push_back(has_residual ? head : Apply("zeros_like", forward, {forward->inputs[i]}));
  }
  return gradients;
}

// An engine's thread must not take the GIL. MXNet runs a copy between devices on the calling one,
// and leaves it to queue the work.
const Op* RunningPython(const Op* op) {
  using Types = PointerArgument<std::vector<int>>;
  using Dispatch = PointerArgument<mxnet::DispatchMode>;
  using Inference = std::function<bool(const NodeAttrs&, int, Dispatch, Types, Types)>;
  auto* inference = Attribute<mxnet::FInferStorageType>(op, "FInferStorageType", true);
  *reinterpret_cast<Inference*>(inference) = [](const NodeAttrs&, const auto&, Dispatch dispatch,
                                                Types, Types outputs) {
    Pointee(dispatch) = mxnet::DispatchMode::kFComputeEx;
    for (int& type : Pointee(outputs)) type = std::max<int>(type, mxnet::kDefaultStorage);
    return true;
  };
  *Attribute<mxnet::FExecType>(op, "FExecType", true) = [](const NodeAttrs&) {
    return mxnet::ExecType::kCrossDeviceCopy;
  };
  for (const char* name : {"FComputeEx<cpu>", "FComputeEx<gpu>"}) {
    if (auto* slot = Attribute<mxnet::FComputeEx>(op, name, true)) *slot = RunUserGradient;
  }
  return op;
}

PyObject *handle_name, *value_name, *amp_flag_name;

// Null if the object or its attribute is missing. The result is only good for its address.
PyObject* Member(PyObject* object, PyObject* name) {
  PyObject* member = object ? PyObject_GetAttr(object, name) : nullptr;
  member ? Py_DecRef(member) : PyErr_Clear();
  return member;
}

// Null for anything but an array.
NDArray* ArrayIn(PyObject* object) {
  if (!PyType_IsSubtype(object->type, interface.array_type)) return nullptr;
  PyObject* handle = PyObject_GetAttr(object, handle_name);
  PyObject* value = handle ? PyObject_GetAttr(handle, value_name) : nullptr;
  void* array = value ? PyLong_AsVoidPtr(value) : nullptr;
  Py_DecRef(handle);
  Py_DecRef(value);
  if (!array) PyErr_Clear();
  return static_cast<NDArray*>(array);
}

class Call {
 public:
  explicit Call(PyObject* arrays) : objects_(arrays), arrays_(PyTuple_Size(arrays)) {
    for (size_t i = 0; i < arrays_.size(); ++i) arrays_[i] = ArrayIn(PyTuple_GetItem(arrays, i));
  }

  bool Describe(Key* key) const {
    int is_tracing = 0;
    if (interface.is_tracing) interface.is_tracing(&is_tracing);
    if (is_tracing) return false;
    key->Put(IsRecording());
    key->PutAddress(Member(PyDict_GetItem(interface.modules, interface.amp_module), amp_flag_name));
    for (size_t i = 0; i < arrays_.size(); ++i) {
      if (!arrays_[i]) return false;
      const NDArray& array = *arrays_[i];
      const mxnet::Context where = ContextOf(array);
      key->PutAddress(PyTuple_GetItem(objects_, i)->type);
      key->Put(array.dtype_, where.dev_type, where.dev_id, array.shape_.ndim());
      if (array.shape_.ndim() < 0) return false;
      key->PutAll(array.shape_);
    }
    return true;
  }

  PyObject* Run(const RoutePointer& route) const {
    return route->steps.empty() ? CallFunction(*route, objects_) : Queue(route);
  }

  static void Raise(const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }

 private:
  static mxnet::Context ContextOf(const NDArray& array) {
    int type, id;
    MXNDArrayGetContext(const_cast<NDArray*>(&array), &type, &id);
    return mxnet::Context::Create(static_cast<mxnet::Context::DeviceType>(type), id);
  }

  PyObject* Queue(const RoutePointer& route) const {
    mxnet::Context where = ContextOf(*arrays_[0]);
    if (where.dev_mask() == kCpu && where.dev_type != where.kCPU) where = mxnet::Context::CPU();
    std::vector<std::unique_ptr<void, int (*)(void*)>> owned;
    std::vector<NDArray*> results;
    for (const std::optional<Layout>& layout : route->results) {
      NDArrayHandle result;
      if (interface.create(layout->sizes.data(), layout->sizes.size(), where.dev_type, where.dev_id,
                           true, layout->dtype, &result)) {
        throw std::runtime_error(MXGetLastError());
      }
      owned.emplace_back(result, MXNDArrayFree);
      results.push_back(static_cast<NDArray*>(result));
    }
    Node node{route, std::vector<int>(arrays_.size()), int(arrays_.size())};
    std::iota(node.inputs.begin(), node.inputs.end(), 0);
    NodeAttrs attrs;
    attrs.op = forward_op;
    attrs.parsed = std::move(node);
    {
      WithoutGil others_may_run;  // MXNet's naive engine runs the kernel at once
      const std::vector<OpReqType> requests(results.size(), mxnet::kWriteTo);
      mxnet::Imperative& imperative = *mxnet::Imperative::Get();
      imperative.InvokeOp(where, attrs, arrays_, results, requests, mxnet::DispatchMode::kFCompute);
      if (route->backward) imperative.RecordOp(std::move(attrs), arrays_, results);
    }
    PyObject* handle = PyLong_FromVoidPtr(owned[0].release());
    PyObject* result = PyObject_CallFunctionObjArgs(route->helper.get(), handle, nullptr);
    Py_DecRef(handle);
    return result;
  }

  PyObject* const objects_;
  std::vector<NDArray*> arrays_;
};

}  // namespace
}  // namespace tvmops

extern "C" [[gnu::visibility("default")]] PyObject* tvmops_functions(const void* interface) {
  using namespace tvmops;
  tvmops::interface = *static_cast<const Interface*>(interface);
  handle_name = PyUnicode_InternFromString("handle");
  value_name = PyUnicode_InternFromString("value");
  amp_flag_name = PyUnicode_InternFromString("_amp_initialized");
  forward_op = RunningKernels(Register("_tvmops"));
  backward_op = RunningKernels(Register("_backward_tvmops"));
  user_gradient_op = RunningPython(Register("_backward_tvmops_user"));
  for (const Op* op : {forward_op, RegisterFused()}) {
    *Attribute<nnvm::FGradient>(op, "FGradient", true) = Gradient;
  }
  for (const Op* op : {backward_op, user_gradient_op}) {
    *Attribute<nnvm::TIsBackward>(op, "TIsBackward", true) = true;
  }
  return Functions<Call>::Export();
}

extern "C" [[gnu::visibility("default")]] int tvmops_number_route(tvmops::RouteHandle* route) {
  return tvmops::NumberRoute(*route);
}
