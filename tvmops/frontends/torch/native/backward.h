// The autograd node of a tvmops function whose forward kernel has run.
//
// A route's helper is `gradients(dy, *saved)` in PyTorch's own operators, for the backward passes
// that must be differentiated, batched or traced themselves. A backward route's function is a user's
// `gradient(dy, *arrays)`.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "functions.h"
#include "tensors.h"

// From torch/csrc/autograd/python_variable.h, which needs Python's headers.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace tvmops {

using torch::autograd::variable_list;

struct TensorObject {
  PyObject head;
  at::Tensor tensor;
};

inline const at::Tensor& Unwrap(PyObject* object) {
  return reinterpret_cast<TensorObject*>(object)->tensor;
}

// From PyTorch 2.13, a node counts its own references.
template <typename Node, typename Pointer = decltype(torch::autograd::Edge::function)>
Pointer Share(Node* node) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return Pointer(node, [](Node* own) { deleteNode(own); });  // which does not recurse
  } else {
    return Pointer::unsafe_steal_from_new(node);
  }
}

// Not a torch::autograd::Function, whose templates would make the build 40% longer.
class KernelBackward final : public torch::autograd::Node {
 public:
  // `tensors` are the call's arrays, then its results. The backward route's end with dy.
  static void Record(const RoutePointer& route, const Tensors& tensors) {
    const size_t count = tensors.size() - route->results.size();
    auto* node = new KernelBackward(route);
    const auto owner = Share<Node>(node);
    for (size_t i = 0; i < count; ++i) {
      node->add_next_edge(torch::autograd::impl::gradient_edge(tensors[i]));
    }
    torch::autograd::create_gradient_edge(const_cast<at::Tensor&>(tensors[count]), owner);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const bool is_needed = Needs(*route->backward, i, tensors.size());
      node->saved_.emplace_back(is_needed ? tensors[i] : at::Tensor(), /*is_output=*/i == count);
    }
  }

  std::string name() const override { return "TvmopsBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& each : saved_) each.reset_data();
  }

 private:
  explicit KernelBackward(RoutePointer route) : route_(std::move(route)) {}

  variable_list apply(variable_list&& incoming) override {
    const std::lock_guard lock(mutex_);
    const at::Tensor& dy = incoming[0];
    if (!dy.defined()) return variable_list(num_outputs());
    variable_list saved;
    for (const auto& each : saved_) saved.push_back(each.unpack(getptr()));
    const bool is_watched = c10::GradMode::is_enabled() || !IsOrdinary(dy) ||
                            c10::impl::TorchDispatchModeTLS::stack_len();
    const PythonObject& users = route_->backward->function;
    variable_list gradients = users        ? InPython(users, dy, {saved.data(), num_outputs()})
                              : is_watched ? InPython(route_->helper, dy, saved)
                                           : ByKernel(dy, saved);
    gradients.resize(num_outputs());  // labels and masks have none
    return gradients;
  }

  variable_list ByKernel(const at::Tensor& dy, const variable_list& saved) const {
    const Route& backward = *route_->backward;
    Tensors tensors(saved.begin(), saved.end());
    tensors.push_back(dy);
    RunKernels(backward, &tensors, dy.device());
    return {tensors.end() - backward.results.size(), tensors.end()};
  }

  static variable_list InPython(const PythonObject& function, const at::Tensor& dy,
                                at::TensorList saved) {
    WithGil gil;
    auto argument = [&](size_t i) { return THPVariable_Wrap(i ? saved[i - 1] : dy); };
    const Owned found = CallOrThrow(function, Own(NewTuple(1 + saved.size(), argument)));
    variable_list gradients;
    for (ssize_t i = 0; i < PyTuple_Size(found.get()); ++i) {
      gradients.push_back(Unwrap(PyTuple_GetItem(found.get(), i)));
    }
    return gradients;
  }

  const RoutePointer route_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace tvmops
